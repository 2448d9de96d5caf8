"""`onceward operations`"""

from typing import Any, get_args

import click
import msgspec

from onceward import Answer, AsyncOnceward, PreconditionFailed, Unfinished
from onceward.cli.database import Failure
from onceward.cli.operator import Name, application_db, spellings, with_application
from onceward.cli.output import Listing, Progress, escaped, json_option, print_one
from onceward.core import codec
from onceward.hops.unfinished import Verdict

_COLUMNS = ("scope", "operation", "key", "state", "reason", "call", "provider_key", "started_at")
_PAGE_ROWS = 200

_scope = click.option("--scope", type=Name("scope"), help="Only this caller's operations.")
_operation = click.option("--operation", type=Name("operation"), help='Only this one. Routes share "http".')


@click.group()
def operations() -> None:
    """Inspect and resolve unfinished steps and external routes, in any application's database."""


@operations.command("list")
@application_db
@_scope
@_operation
@click.option("--all", "everything", is_flag=True, help="Also those that are running or will be resumed.")
@click.option("--limit", type=click.IntRange(min=1), help="Stop after this many.")
@json_option
def list_operations(db: str, everything: bool, limit: int | None, as_json: bool, **search: Any) -> None:
    """Print the parked operations, in order of scope, operation and key."""
    empty = f"No operations are {'unfinished' if everything else 'parked'}."

    async def work(once: AsyncOnceward) -> None:
        last = None
        with Listing(_COLUMNS, as_json=as_json, empty=empty) as listing, Progress("operations") as progress:
            while page := await once.unfinished(
                parked=not everything, after=last, limit=_PAGE_ROWS, **search
            ):
                for last in page:
                    listing.add(msgspec.structs.asdict(last))
                    if listing.count == limit:
                        return
                progress(listing.count)

    with_application(db, work)


@operations.command()
@click.argument("key", type=Name("key"))
@application_db
@_scope
@_operation
@click.option("--data", is_flag=True, help="Also print the payload and results, which may be personal data.")
@json_option
def show(key: str, db: str, scope: str | None, operation: str | None, data: bool, as_json: bool) -> None:
    """Print how far KEY got, and which call is in doubt. Exits with 1 if it is not unfinished."""
    found = with_application(db, lambda once: _find(once, key, scope, operation))
    row = msgspec.structs.asdict(found)
    payload, steps = row.pop("payload"), row.pop("steps")
    row["steps"] = list(steps)
    if data:
        row |= {"payload": _typed_json(payload), "results": _typed_json(steps)}
    print_one(row, as_json=as_json)


@operations.command()
@click.argument("key", type=Name("key"))
@click.argument("verdict", type=click.Choice(get_args(Verdict), case_sensitive=False))
@application_db
@_scope
@_operation
@click.option("--value", metavar="JSON", help="The call's result, the operation's, or a route's body.")
@click.option("--status", type=click.IntRange(200, 599), help="The HTTP status, for a route.")
@click.option("--if-version", metavar="VERSION", help="Refuse if it has changed since `show` printed this.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
def resolve(
    key: str,
    verdict: Verdict,
    db: str,
    scope: str | None,
    operation: str | None,
    value: str | None,
    status: int | None,
    if_version: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Settle the parked operation KEY, once you have asked the provider what happened.

    \b
    done      The call took effect, and gave --value. The remaining steps will run.
    not-done  The call did not take effect, and never will. It will be sent again.
    resume    Try again from where it stopped, if that is safe.
    close     Run nothing more. Retries get --value.
    """
    result = _result(verdict, value, status)
    found = with_application(db, lambda once: _find(once, key, scope, operation))
    if if_version is not None and if_version.strip().lower() != found.version:
        raise Failure("The operation has changed since that version. Look at it again.")
    if found.kind == "route" and verdict in ("done", "close") and status is None:
        raise Failure("This is a route. Give the --status, and any --value, that retries will get.")
    if not yes:
        what = f"{escaped(found.operation)} {escaped(found.key)} in scope {escaped(found.scope)}"
        click.confirm(f"Resolve {what} as {verdict}?", abort=True, err=True)

    async def work(once: AsyncOnceward) -> None:
        try:
            await once.resolve(found, verdict, result)
        except PreconditionFailed as error:
            raise Failure(str(error)) from None

    with_application(db, work)
    identity = {"scope": found.scope, "operation": found.operation, "key": found.key}
    print_one({**identity, "resolved": verdict}, as_json=as_json)


def _result(verdict: Verdict, value: str | None, status: int | None) -> Any:
    if value is None and status is None:
        if verdict in ("done", "close"):
            raise click.UsageError(f"{verdict} needs --value, which may be null, or for a route --status.")
        return None
    text = (value or "").strip("\ufeff \t\r\n").encode(errors="surrogateescape")
    try:
        if status is None:
            return codec.decode(text)
        if text:
            msgspec.json.decode(text)
    except Exception:
        raise click.UsageError("--value is not valid JSON. A string needs its quotes: '\"ch_1\"'.") from None
    if text and status in (204, 304):
        raise click.UsageError(f"A {status} has no body. Leave out --value.")
    headers = [("content-type", "application/json"), ("content-length", str(len(text)))] if text else []
    return Answer(status, headers, text)


def _typed_json(value: Any) -> Any:
    return msgspec.json.decode(codec.encode(value))


class _NotFound(click.ClickException):
    exit_code = 1


async def _find(once: AsyncOnceward, key: str, scope: str | None, operation: str | None) -> Unfinished:
    for spelling in spellings(key):
        found = await once.unfinished(scope=scope, operation=operation, key=spelling, limit=2)
        if len(found) > 1:
            raise Failure("Several operations have this key. Give --scope and --operation.")
        if found:
            return found[0]
    raise _NotFound(f"{escaped(key)} is not unfinished. `onceward keys show` tells whether it completed.")
