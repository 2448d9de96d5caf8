"""Migrating and purging, in transactions that need no claim and may take their time."""

import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from onceward.core.errors import OncewardError, SetupError, Unavailable
from onceward.core.ports import Fault, Link, Mode
from onceward.core.store import PURGE_BATCH_ROWS, Store
from onceward.core.transaction import current
from onceward.db import migrate as migrations

T = TypeVar("T")

_PATIENT = Mode("read-committed", lock_timeout_ms=120_000)
_READING = _PATIENT._replace(isolation="repeatable-read", read_only=True)
_MIGRATION_RETRIES = 5


async def migrate(store: Store, components: Sequence[migrations.Migrations]) -> None:
    """Where no lock keeps migrators apart, the loser of a race starts again and finds the work done."""
    apply = partial(migrations.apply, dialect=store.dialect, components=components)
    for attempt in range(_MIGRATION_RETRIES):
        try:
            return await bare_transaction(store, apply)
        except Exception as error:
            if store.classify(error) not in (Fault.DUPLICATE, Fault.CONFLICT):
                raise
        await store.runner.sleep(random.uniform(0, 0.04 * 2**attempt))
    return await bare_transaction(store, apply)


async def require_tables(store: Store) -> None:
    """For adapters, so that a missing migration fails at start-up."""

    async def missing(link: Link) -> list[str]:
        try:
            return await migrations.missing_statements(link, store.dialect, [migrations.LIBRARY])
        finally:
            await store.dialect.finish_migration(link)

    if await bare_transaction(store, missing):
        raise SetupError("Onceward's tables are missing or out of date. Call once.migrate() first.")


async def purge(store: Store, progress: Callable[[int], object] | None) -> int:
    total = 0
    while True:
        started_s = time.monotonic()
        removed = await bare_transaction(store, lambda link: store.dialect.purge(link, PURGE_BATCH_ROWS))
        total += removed
        store.counts["purged"] += removed
        if progress:
            progress(total)
        if removed < PURGE_BATCH_ROWS:
            return total
        await let_others_write(store, started_s)


async def let_others_write(store: Store, started_s: float) -> None:
    """Between batches. SQLite does not queue for its one lock, so a busy loop would keep everyone out."""
    if store.dialect.name == "sqlite":
        await store.runner.sleep(min(time.monotonic() - started_s, 0.1))


async def bare_transaction(
    store: Store, work: Callable[[Link], Awaitable[T]], *, read_only: bool = False
) -> T:
    if current(store.driver.source):
        raise SetupError("This cannot run inside protected work. Call it before or after.")
    gate = store.read_gate if read_only else store.write_gate
    await gate.enter(store.runner, "")
    try:
        link = await store.driver.connect(read_only=read_only)
        try:
            await link.begin(_READING if read_only else _PATIENT)
            value = await work(link)
            await link.commit()
            await link.reset()
        except BaseException as error:
            lost = link.broken()
            with suppress(Exception):
                await link.discard()
            if isinstance(error, Exception) and not isinstance(error, OncewardError):
                _explain(error, Fault.LOST if lost else store.classify(error))
            raise
        await link.release()
        return value
    finally:
        gate.leave("")


def _explain(error: Exception, fault: Fault | None) -> None:
    if fault in (Fault.LOST, Fault.CONTENDED):
        raise Unavailable("The database was lost, or stayed locked. Try again.") from error
    if fault is Fault.NO_SCHEMA:
        raise SetupError(f"A table is missing ({error}). Run the migrations.") from error
