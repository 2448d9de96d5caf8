"""`onceward serve`"""

import os
import socket
import uuid
from dataclasses import replace
from typing import Literal

import click

from onceward import SetupError
from onceward.cli.database import Failure, with_database
from onceward.cli.options import Duration, db_option, option
from onceward.ledger import first_run, server
from onceward.ledger.settings import Settings
from onceward.ledger.webhook import check as check_webhook
from onceward.ledger.webhook import stored_secret


class _Secret(click.types.StringParamType):
    name = "text"
    envvar_list_splitter = "\n"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not value.strip() or not value.strip().isprintable():
            self.fail("it must be printable text, and not empty.", param, ctx)
        return value.strip()


@click.command()
@db_option
@option("--host", default="127.0.0.1", help="The address to listen on.")
@option("--port", default=8000, type=click.IntRange(0, 65535), help="0 takes any free port.")
@option("--workers", default=1, type=click.IntRange(1, 256), help="Processes.")
@option("--retention", default="24h", type=Duration(), help="How long a key's answer is kept.")
@option("--wait", default="1s", type=Duration(may_be_zero=True), help="How long to wait for a key in flight.")
@option(
    "--isolation",
    default="read-committed",
    type=click.Choice(["read-committed", "serializable"], case_sensitive=False),
    help="On PostgreSQL. SQLite is always serializable.",
)
@option(
    "--secret",
    multiple=True,
    type=_Secret(),
    help="Signs tokens and ETags, instead of a secret kept in the database. To rotate, give new, then old.",
)
@option("--webhook", metavar="URL", help="POST a signed event there for each transfer.")
@option(
    "--webhook-secret",
    multiple=True,
    type=_Secret(),
    help="whsec_..., instead of one that is generated and shown once. To rotate, give new and old.",
)
def serve(
    *,
    db: str,
    host: str,
    port: int,
    workers: int,
    retention: float,
    wait: float,
    isolation: Literal["read-committed", "serializable"],
    secret: tuple[str, ...],
    webhook: str | None,
    webhook_secret: tuple[str, ...],
) -> None:
    """Migrate the database and serve the transfer API."""
    settings = Settings(db=db, retention_s=retention, wait_s=wait, isolation=isolation, secrets=secret)
    try:
        check_webhook(webhook, webhook_secret)
    except SetupError as error:
        raise Failure(str(error)) from None
    # The port comes first, so that a server that cannot start does not use up the first run.
    with _listen(host.strip().strip("[]"), port) as listener:
        url = _url_of(listener)
        if api_key := with_database(db, first_run.prepare):
            _welcome(url, api_key)
        if webhook:
            signing = webhook_secret or (_stored_webhook_secret(db),)
            settings = replace(settings, webhook=webhook, webhook_secrets=signing)
        click.echo(f"Serving on {url}")
        server.serve(settings, listener, workers)


def _stored_webhook_secret(db: str) -> str:
    secret, is_new = with_database(db, stored_secret)
    if is_new:
        click.echo(f"This secret signs the events, and is shown only now.\n\n  Webhook secret: {secret}\n")
    return secret


def _listen(host: str, port: int) -> socket.socket:
    if not host:
        raise Failure("--host is empty. Use 0.0.0.0 to listen on every address.")
    try:
        return server.listen(host, port)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "no such address"
        raise Failure(
            f"Cannot listen on {host} port {port}: {reason}. Choose another --host or --port."
        ) from None


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _welcome(url: str, api_key: str) -> None:
    balances = " and ".join(f"{name} ({balance})" for name, balance in first_run.OPENING_BALANCES.items())
    click.echo(
        f"Made the tenant {first_run.FIRST_TENANT}, with accounts {balances}. Its key is shown only now.\n\n"
        f"  API key: {api_key}\n\n"
        "Send this twice. The money moves once:\n\n"
        f'  curl -i {url}/transfers -H "Authorization: Bearer {api_key}" '
        f'-H "Idempotency-Key: {uuid.uuid4()}" -d "from=A&to=B&amount=100"\n\n'
        f"Or open {url}/ and paste the key, to lose an answer and compare four ways to retry.\n"
    )
