"""Migrating and purging, in transactions that need no claim and may take their time."""

import random
import time
from collections.abc import Callable, Sequence
from functools import partial

from onceward.core.errors import SetupError
from onceward.core.ports import Fault, Link
from onceward.core.store import PURGE_BATCH_ROWS, Store
from onceward.db import migrate as migrations
from onceward.db.own import bare_transaction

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
