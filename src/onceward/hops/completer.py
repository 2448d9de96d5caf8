"""Finishes the operations that their callers abandoned. Any number of completers can run at once."""

import logging
import random
from collections.abc import Callable, Mapping

from onceward.core.ports import Rows
from onceward.core.runner import Signal
from onceward.core.settings import Duration, count, seconds
from onceward.core.store import Store
from onceward.hops.lease_rows import LeaseRows, error_name
from onceward.hops.leases import Leases, refuse_transaction
from onceward.hops.operations import Definition

log = logging.getLogger("onceward")

_ROUND_OPERATIONS = 100


async def complete(
    store: Store,
    definitions: Mapping[str, Definition],
    limit: int,
    stopped: Callable[[], bool] = lambda: False,
) -> int:
    """Try up to `limit` due operations of each name, and count those that finish."""
    refuse_transaction(store, "A completer")
    most = count("limit", limit)

    async def find(rows: LeaseRows) -> list[tuple[Definition, Rows]]:
        return [
            (each, await rows.link.fetch(rows.sql["due"], {"operation": each.name, "most": most}))
            for each in list(definitions.values())
        ]

    found = await Leases(store, store.runner, reading=True).transact(find)
    due = [(definition, scope, key) for definition, keys in found for scope, key in keys]
    random.shuffle(due)  # or completers would all race for the same one
    finished = 0
    for definition, scope, key in due:
        if stopped():
            break
        finished += await definition.resume(scope, key)
    return finished


class Completer:
    """Runs `complete` in the background while its block lasts."""

    def __init__(
        self, store: Store, definitions: Mapping[str, Definition], interval: Duration, workers: int
    ) -> None:
        self._store, self._definitions = store, definitions
        self._interval_s, self._workers = seconds("interval", interval), count("workers", workers)
        self._stopped = False
        self._sleepers: dict[int, Signal] = {}
        self._ends: list[Signal] = []

    async def __aenter__(self) -> None:
        runner = self._store.runner
        self._ends = [runner.signal() for _ in range(self._workers)]
        for number in range(self._workers):
            runner.spawn(self._work(number))

    async def __aexit__(self, *raised: object) -> None:
        """Operations under way get a lease's length to finish. Another completer would resume the rest."""
        self._stopped = True
        for sleeper in list(self._sleepers.values()):
            sleeper.set()
        patience_s = max((each.lease_ms for each in self._definitions.values()), default=0) / 1000
        for end in self._ends:
            await end.wait(max(patience_s, 5))

    async def _work(self, number: int) -> None:
        try:
            while True:
                # Made before the check, so that a stop cannot fall between the two.
                sleeper = self._sleepers[number] = self._store.runner.signal()
                if self._stopped:
                    return
                if not await self._round():
                    await sleeper.wait(self._interval_s * random.uniform(0.5, 1.5))
        finally:
            self._ends[number].set()

    async def _round(self) -> int:
        try:
            return await complete(self._store, self._definitions, _ROUND_OPERATIONS, lambda: self._stopped)
        except Exception as error:
            log.warning("A completer's round failed: %s.", error_name(error))
            return 0
