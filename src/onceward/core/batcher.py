"""Lets whatever callers are waiting share one commit. There is no timer: a lone caller runs at once."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from onceward.core import protocol
from onceward.core.attempts import Attempts
from onceward.core.batch import (
    BatchWork,
    Entry,
    Item,
    Result,
    attempt_batch,
    claim_for,
    fails_everyone,
    for_entry,
    one_each,
)
from onceward.core.errors import InFlight, OutcomeUnknown
from onceward.core.faults import Contended
from onceward.core.gate import FairQueue, overloaded
from onceward.core.keys import check_name
from onceward.core.records import Outcome
from onceward.core.runner import Runner, Signal
from onceward.core.store import Store
from onceward.core.transaction import current

_SHARED = "\nshared"  # the name of a lane and of its line for a connection, which no scope can have
_HELPINGS = 16  # in which the callers of one batch are woken


class _Waiter:
    __slots__ = ("entry", "left", "result", "scope", "settled", "signal", "stalled", "taken")

    def __init__(self, scope: str, entry: Entry, signal: Signal) -> None:
        self.scope, self.entry, self.signal = scope, entry, signal
        self.taken = self.settled = self.left = self.stalled = False
        self.result: Result | None = None  # None, once settled, means "run by yourself"

    def settle(self, result: Result | None) -> None:
        self.result, self.taken, self.settled = result, True, True


class Gatherer:
    """One batch runs at a time, and the next gathers meanwhile. Whatever would stall it leaves it.

    The items of a batch that met a locked row run alone. Until they are done, their scopes' later items are
    batched in lanes of their own, so a scope that keeps asking for that row holds up the others only once.
    """

    def __init__(
        self, store: Store, runner: Runner, work: BatchWork, max_items: int, timeout_s: float
    ) -> None:
        self._store, self._runner, self._work = store, runner, work
        self._max_items, self._timeout_s = max_items, timeout_s
        self._waiting: FairQueue[_Waiter] = FairQueue(store.settings.max_queue)
        self._running: set[str] = set()  # lanes
        self._stalled: Counter[str] = Counter()  # by scope
        self._lock = threading.Lock()

    async def submit(self, item: Item) -> Outcome[Any]:
        deadline_s = time.monotonic() + self._timeout_s
        claim = claim_for(self._store, item)
        scope, entry = claim.scope if claim else check_name("scope", item.scope), (item, claim)
        nested = current(self._store.driver.source) is not None
        waiter = _Waiter(scope, entry, self._runner.signal())
        try:
            result = None if nested else await self._wait_for_batch(waiter)
            if result is None or isinstance(result, InFlight):
                return await self._run_alone(scope, entry, deadline_s - time.monotonic())
        finally:
            if waiter.stalled:
                self._unstall(scope)
        if isinstance(result, Exception):
            raise result
        return result

    async def _wait_for_batch(self, waiter: _Waiter) -> Result | None:
        with self._lock:
            if refused := self._waiting.push(waiter.scope, waiter):
                refused.settle(overloaded())
                refused.signal.set()
                self._store.counts["overloads"] += 1
        self._start_lane_of(waiter.scope)
        gathered = self._store.flights.gathered
        if claim := waiter.entry[1]:
            gathered[waiter] = claim.identity
        try:
            await waiter.signal.wait(self._timeout_s)
        finally:
            gathered.pop(waiter, None)
            with self._lock:
                waiter.left = True
                if not waiter.taken:
                    self._waiting.remove(waiter.scope, waiter)
        if waiter.settled:
            return waiter.result
        return _too_slow(waiter.entry) if waiter.taken else overloaded()

    def _start_lane_of(self, scope: str) -> None:
        with self._lock:
            lane = scope if scope in self._stalled else _SHARED
            if lane in self._running or scope not in self._waiting:
                return
            self._running.add(lane)
        self._runner.spawn(self._run_batches(lane))

    def _stall(self, waiters: list[_Waiter]) -> None:
        with self._lock:
            for waiter in waiters:
                if not waiter.left:
                    waiter.stalled = True
                    self._stalled[waiter.scope] += 1
        for scope in {waiter.scope for waiter in waiters}:
            self._start_lane_of(scope)

    def _unstall(self, scope: str) -> None:
        with self._lock:
            self._stalled[scope] -= 1
            if not self._stalled[scope]:
                del self._stalled[scope]
        self._start_lane_of(scope)

    async def _run_batches(self, lane: str) -> None:
        try:
            while waiters := self._take(lane):
                for waiter, result in zip(waiters, await self._run(waiters, lane), strict=True):
                    waiter.settle(result)
                # All at once, their answers would keep the next batch from its database, and then leave
                # the loop idle while that batch writes.
                self._runner.wake([waiter.signal for waiter in waiters], len(waiters) // _HELPINGS + 1)
        except BaseException:
            self._running.discard(lane)
            raise

    def _take(self, lane: str) -> list[_Waiter]:
        with self._lock:
            if lane == _SHARED:
                waiters = self._waiting.take(self._max_items, passing_over=self._stalled)
            else:
                waiters = self._waiting.take_from(lane, self._max_items) if lane in self._stalled else []
            for waiter in waiters:
                waiter.taken = True
            if not waiters:
                self._running.remove(lane)
        return waiters

    async def _run(self, waiters: list[_Waiter], lane: str) -> Sequence[Result | None]:
        store, runner, entries = self._store, self._runner, [waiter.entry for waiter in waiters]
        try:
            with runner.limit(self._timeout_s):
                return await attempt_batch(store, runner, self._work, entries, hurried=True, line=lane)
        except TimeoutError:
            return [_too_slow(entry) for entry in entries]
        except Exception as error:
            if fails_everyone(error):
                return [for_entry(error, claim) for _, claim in entries]
            if isinstance(error, Contended):
                self._stall(waiters)
            return [None] * len(entries)

    async def _run_alone(self, scope: str, entry: Entry, left_s: float) -> Outcome[Any]:
        store, runner, (item, claim) = self._store, self._runner, entry

        async def work_on_one(connection: Any) -> Any:
            (value,) = one_each(await runner.call(self._work, connection, [item]), 1)
            if isinstance(value, Exception):
                raise value
            return value

        attempts = Attempts(store, runner, scope, store.mode)
        try:
            with runner.limit(max(left_s, 0)):
                return await protocol.run(attempts, work_on_one, claim, store.settings.wait_s)
        except TimeoutError as error:
            raise _too_slow(entry) from error


def _too_slow(entry: Entry) -> OutcomeUnknown:
    claim = entry[1]
    return OutcomeUnknown(
        "The database took too long, so the operation may or may not have taken effect. "
        "Retry under the same key to find out.",
        claim.key if claim else None,
    )
