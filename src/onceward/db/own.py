"""Transactions for Onceward's own SQL: migrations, purges, secrets, and what the hops store."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from onceward.core.attempts import Attempts
from onceward.core.ports import Link, Mode
from onceward.core.runner import Runner
from onceward.core.store import Store

T = TypeVar("T")


async def own_transaction(
    store: Store,
    runner: Runner,
    work: Callable[[Link], Awaitable[T]],
    *,
    mode: Mode | None = None,
    scope: str = "",
) -> T:
    """Run `work(link)` and commit, at READ COMMITTED unless `mode` says otherwise.

    It has the retries and errors of any attempt, and joins protected work that encloses it.
    """
    attempts = Attempts(store, runner, scope, mode or store.mode._replace(isolation="read-committed"))
    try:
        while True:
            await attempts.begin(())
            try:
                value = await runner.io(_await(work, attempts.transaction.link))
            except Exception as error:
                if await attempts.fail(error, ours=True):
                    continue
                raise
            if await attempts.commit(()):
                return value
    finally:
        await attempts.close()


async def _await(work: Callable[[Link], Awaitable[T]], link: Link) -> T:
    return await work(link)
