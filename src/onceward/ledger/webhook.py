"""Tells a receiver of each transfer, through an event that commits with it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from onceward import Answer, AsyncOnceward, AsyncRelay, Event, Item, OncewardError, SetupError
from onceward.hops.webhook import AsyncWebhook, new_secret
from onceward.ledger.database import Sql
from onceward.ledger.failures import log_failure
from onceward.ledger.transfers import post_batch

# Not the default one, so that another application's events in this database never go to the webhook.
DESTINATION = "ledger-webhook"
CONCURRENCY = 128

_STOP_WAIT_S = 2
_RESTART_PAUSE_S = 5


def check(url: str | None, secrets: Sequence[str]) -> None:
    """Raises SetupError for what the workers would refuse."""
    if url is not None:
        AsyncWebhook(url, secret=secrets or new_secret())
    elif secrets:
        raise SetupError("--webhook-secret is given without --webhook, so no event would be sent.")


async def stored_secret(once: AsyncOnceward) -> tuple[str, bool]:
    """The generated secret, and whether this call made it."""
    candidate = new_secret()

    async def work(connection: Any) -> str:
        sql = Sql.on(connection)
        await sql.rows("INSERT INTO ledger_webhook_secret VALUES (1, $1) ON CONFLICT DO NOTHING", candidate)
        return str((await sql.row("SELECT secret FROM ledger_webhook_secret"))[0])

    secret = await once.atomic(work)
    return secret, secret == candidate


async def post_and_announce(
    once: AsyncOnceward, connection: Any, items: list[Item]
) -> list[Answer | OncewardError]:
    results = await post_batch(connection, items)
    await once.outbox.emit_many(
        Event("transfer.completed", msgspec.Raw(each.body), destination=DESTINATION)
        for each in results
        if isinstance(each, Answer) and each.status == 201
    )
    return results


@asynccontextmanager
async def relaying(once: AsyncOnceward, url: str | None, secrets: Sequence[str]) -> AsyncIterator[None]:
    """Send events while the block runs, if there is a URL. Each worker has a relay of its own."""
    if url is None:
        yield
        return
    async with AsyncWebhook(url, secret=secrets) as send:
        relay = once.outbox.relay(send, destination=DESTINATION, concurrency=CONCURRENCY)
        task = asyncio.create_task(_keep_running(relay))
        try:
            yield
        finally:
            relay.stop()
            with suppress(TimeoutError):  # what is still being sent will be sent again
                await asyncio.wait_for(task, _STOP_WAIT_S)


async def _keep_running(relay: AsyncRelay) -> None:
    while True:
        try:
            return await relay.run()
        except Exception as error:
            log_failure("The webhook's relay failed, and will start again", error)
        await asyncio.sleep(_RESTART_PAUSE_S)
