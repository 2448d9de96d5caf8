"""Connections that skip the pool, from one transaction to the next, while protected work overlaps.

A visit to the pool costs a twentieth of a light request, and a round trip with `pool_pre_ping`.
"""

import time

from sqlalchemy.pool import QueuePool

from onceward.core.runner import ASYNC, run_sync
from onceward.db.drivers.idle import Idle
from onceward.db.drivers.sqlalchemy.links import Checkout

_LONGEST_AWAY_S = 1.0  # so that recycling, invalidation and dispose() reach a busy connection too


class Spares:
    """Of one engine."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._kept: Idle[Checkout] = Idle()

    def admit(self, checkout: Checkout) -> None:
        """Not if the application listens to its pool, perhaps to clean a connection between two users."""
        pool = checkout.pool
        listened = pool.dispatch.checkout or pool.dispatch.checkin or pool.dispatch.reset
        has_others = isinstance(pool, QueuePool) and (pool.size() > 1 or pool._max_overflow)
        if has_others and not listened and checkout.dialect.name != "sqlite":
            checkout.keep, checkout.due_back_s = self._keep, time.monotonic() + _LONGEST_AWAY_S

    def _keep(self, checkout: Checkout) -> bool:
        """Not while the pool is used up, since the rest of the application may be waiting there."""
        if checkout.pool.checkedout() > self._places:
            return False
        self._kept.put(checkout)
        return True

    async def take(self) -> Checkout | None:
        while (checkout := self._kept.take()) and (
            time.monotonic() > checkout.due_back_s
            # Another has lost its server since this one was made.
            or checkout.pool._invalidate_time > checkout.pooled._connection_record.starttime
        ):
            await checkout.check_in()
        return checkout

    def give_way(self) -> bool:
        """For the rest of the application, which is about to ask the pool and must not wait for a spare."""
        if checkout := self._kept.take():
            checkout.close()
        return checkout is not None

    def give_back(self, *, is_async: bool) -> None:
        """On an event loop it takes a task. Until that runs, `dispose()` must still find them here."""
        if self._kept:
            (ASYNC.spawn if is_async else run_sync)(self._check_in())

    async def _check_in(self) -> None:
        while checkout := self._kept.take():
            await checkout.check_in()
