"""Bounded waiting, in which scopes take turns so that none can starve the rest."""

import threading
import time
from collections import OrderedDict, deque
from typing import Generic, TypeVar

from onceward.core.errors import Unavailable
from onceward.core.runner import Runner, Signal

T = TypeVar("T")


def overloaded() -> Unavailable:
    return Unavailable("Too many requests are waiting for the database. Retry under the same key.")


class FairQueue(Generic[T]):
    """First in, first out within a scope, and round robin between scopes. Not thread-safe."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lines: OrderedDict[str, deque[T]] = OrderedDict()
        self._longest = ""
        self.size = 0

    def push(self, scope: str, entry: T) -> T | None:
        """Returns the entry that lost its place, if the queue was full: the last of the longest line."""
        line = self._lines.get(scope)
        if line is None:
            line = self._lines[scope] = deque()
        line.append(entry)
        self.size += 1
        # Tracked as lines grow, not searched for: refusals must stay cheap under overload.
        if len(line) >= len(self._lines.get(self._longest, ())):
            self._longest = scope
        if self.size <= self._capacity:
            return None
        refused = self._lines[self._longest].pop()
        self._shrank(self._longest)
        return refused

    def pop(self) -> T:
        scope = next(iter(self._lines))
        self._lines.move_to_end(scope)
        entry = self._lines[scope].popleft()
        self._shrank(scope)
        return entry

    def entries(self) -> list[tuple[str, T]]:
        return [(scope, entry) for scope, line in self._lines.items() for entry in line]

    def remove(self, scope: str, entry: T) -> None:
        self._lines[scope].remove(entry)
        self._shrank(scope)

    def _shrank(self, scope: str) -> None:
        self.size -= 1
        if not self._lines[scope]:
            del self._lines[scope]


class _Ticket:
    __slots__ = ("admitted", "signal", "since_s")

    def __init__(self, signal: Signal) -> None:
        self.signal = signal
        self.since_s = time.monotonic()
        self.admitted: bool | None = None

    def decide(self, admitted: bool) -> None:
        self.admitted = admitted
        self.signal.set()


class Gate:
    """Admits no more transactions than there are connections, before any of them takes a thread."""

    def __init__(self, places: int, max_queue: int, timeout_s: float) -> None:
        self._free = places
        self._timeout_s = timeout_s
        self._waiting: FairQueue[_Ticket] = FairQueue(max_queue)
        self._lock = threading.Lock()

    async def enter(self, runner: Runner, scope: str) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            ticket = _Ticket(runner.signal())
            if refused := self._waiting.push(scope, ticket):
                refused.decide(False)
        try:
            await ticket.signal.wait(self._timeout_s)
        except BaseException:
            if self._withdraw(scope, ticket):
                self.leave()
            raise
        if not self._withdraw(scope, ticket):
            raise overloaded()

    def leave(self) -> None:
        with self._lock:
            if self._waiting.size:
                self._waiting.pop().decide(True)
            else:
                self._free += 1

    def turn_away(self, waited_s: float) -> None:
        """Refuse those who have waited that long. In an outage, each would use up a timeout in turn."""
        with self._lock:
            before_s = time.monotonic() - waited_s
            for scope, ticket in self._waiting.entries():
                if ticket.since_s < before_s:
                    self._waiting.remove(scope, ticket)
                    ticket.decide(False)

    def _withdraw(self, scope: str, ticket: _Ticket) -> bool:
        with self._lock:
            if ticket.admitted is None:
                self._waiting.remove(scope, ticket)
            return bool(ticket.admitted)
