"""Measures the work that is waiting, for every process that shares the database."""

from onceward.core.store import Store
from onceward.db.own import bare_transaction
from onceward.hops.outbox import AsyncOutbox
from onceward.hops.unfinished import count_parked


async def read_gauges(store: Store) -> dict[str, float]:
    lag = store.dialect.queries("records")["purge_lag"]
    ((lag_ms,),) = await bare_transaction(store, lambda link: link.fetch(lag, {}), read_only=True)
    outbox = await AsyncOutbox(store).stats()
    return {
        "parked_operations": await count_parked(store),
        "parked_events": outbox.parked,
        "outbox_backlog": outbox.backlog,
        "outbox_lag_seconds": outbox.lag_s,
        "purge_lag_seconds": max(int(lag_ms or 0), 0) / 1000,
    }
