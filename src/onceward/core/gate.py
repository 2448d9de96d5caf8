"""Bounded waiting, in which scopes take turns so that none can starve the rest."""

import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Container, Hashable
from itertools import islice
from typing import Self

from msgspec import field

from onceward.core.errors import Unavailable
from onceward.core.runner import Runner, Signal
from onceward.core.transient import Transient

_LEAST_PLACES_TO_RESERVE_ONE = 5
_LEAST_PLACES_FOR_GROUPS = 8


def overloaded() -> Unavailable:
    return Unavailable("Too many requests are waiting for the database. Retry under the same key.")


class FairQueue[T]:
    """First in, first out within a line, and round robin between lines. Not thread-safe."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lines: OrderedDict[Hashable, deque[T]] = OrderedDict()
        self.lines = self._lines.keys()  # their names, in the order of their turns
        self._longest: Hashable = ""
        self._most = 0  # no line is longer, and `_longest` was that long
        self.size = 0

    def __contains__(self, name: Hashable) -> bool:
        return name in self._lines

    def push(self, name: Hashable, entry: T) -> T | None:
        """Returns the entry that lost its place, if the queue was full: the last of the longest line."""
        line = self._lines.get(name)
        if line is None:
            line = self._lines[name] = deque()
        line.append(entry)
        self.size += 1
        # Tracked as lines grow, not searched for: refusals must stay cheap under overload.
        if len(line) >= self._most:
            self._longest, self._most = name, len(line)
        if self.size <= self._capacity:
            return None
        if len(self._lines.get(self._longest, ())) < self._most:
            self._longest = max(reversed(self._lines), key=lambda each: len(self._lines[each]))
            self._most = len(self._lines[self._longest])
        refused = self._lines[self._longest].pop()
        self._shrank(self._longest)
        return refused

    def pop(self, name: Hashable) -> T:
        self._lines.move_to_end(name)
        entry = self._lines[name].popleft()
        self._shrank(name)
        return entry

    def take(self, most: int, passing_over: Container[Hashable] = ()) -> list[T]:
        taken: list[T] = []
        turns = deque(islice((name for name in self._lines if name not in passing_over), most))
        while turns and len(taken) < most:
            taken.append(self.pop(name := turns.popleft()))
            if name in self._lines:
                turns.append(name)
        return taken

    def take_from(self, name: Hashable, most: int) -> list[T]:
        return [self.pop(name) for _ in range(min(len(self._lines.get(name, ())), most))]

    def entries(self) -> list[tuple[Hashable, T]]:
        return [(name, entry) for name, line in self._lines.items() for entry in line]

    def remove(self, name: Hashable, entry: T) -> None:
        self._lines[name].remove(entry)
        self._shrank(name)

    def _shrank(self, name: Hashable) -> None:
        self.size -= 1
        if not self._lines[name]:
            del self._lines[name]


class _Ticket(Transient):
    signal: Signal
    since_s: float = field(default_factory=time.monotonic)
    admitted: bool | None = None

    def refuse(self) -> None:
        self.admitted = False
        self.signal.set()


class Gate:
    """Admits no more transactions than there are connections, before any of them takes a thread.

    Taking turns is not enough, because a scope that waits on a locked row keeps each place that it gets. So a
    free place goes to the scope that has fewest, and the last of five or more only to a scope that has none.
    """

    def __init__(
        self,
        places: int,
        max_queue: int,
        timeout_s: float,
        on_empty: Callable[[], object] = tuple,
        counts: Counter[str] | None = None,
    ) -> None:
        """`on_empty` is called when the last one inside has left."""
        self._places = self._free = places
        self._on_empty = on_empty
        self._counts = Counter[str]() if counts is None else counts
        self._held: dict[Hashable, int] = {}
        self._timeout_s = timeout_s
        self.waiting: FairQueue[_Ticket] = FairQueue(max_queue)
        self._lock = threading.Lock()
        self.narrow(places)

    def narrow(self, most_places: int) -> None:
        with self._lock:
            fewer = max(self._places - most_places, 0)
            self._places, self._free = self._places - fewer, self._free - fewer
            self._admits_in_groups = self._places >= _LEAST_PLACES_FOR_GROUPS
            self._reserved = int(self._places >= _LEAST_PLACES_TO_RESERVE_ONE)

    async def enter(self, runner: Runner, scope: str) -> Self:
        with self._lock:
            if self._free and self._admit(scope):
                return self
            ticket = _Ticket(runner.signal())
            if refused := self.waiting.push(scope, ticket):
                refused.refuse()
        try:
            await ticket.signal.wait(self._timeout_s)
        except BaseException:
            if self._withdraw(scope, ticket):
                self.leave(scope)
            raise
        if not (ticket.admitted or self._withdraw(scope, ticket)):
            self._counts["overloads"] += 1
            raise overloaded()
        return self

    def leave(self, scope: str) -> None:
        with self._lock:
            self._free += 1
            if (held := self._held.pop(scope)) > 1:
                self._held[scope] = held - 1
            if self.waiting.size and self._admit(neediest := self._neediest()):
                ticket = self.waiting.pop(neediest)
                ticket.admitted = True
                ticket.signal.set_with_others() if self._admits_in_groups else ticket.signal.set()
            if self._held:
                return
        self._on_empty()

    def has_others(self) -> bool:
        """Inside or waiting, beside the one who asks from inside."""
        return self.waiting.size > 0 or self._places - self._free > 1

    def _admit(self, scope: Hashable) -> bool:
        held = self._held.get(scope, 0)
        if self._free <= (self._reserved if held else 0):
            return False
        self._free -= 1
        self._held[scope] = held + 1
        return True

    def _neediest(self) -> Hashable:
        lines = self.waiting.lines
        for scope in lines:  # it passes no more scopes than there are places
            if scope not in self._held:
                return scope
        return min(lines, key=self._held.__getitem__)

    def turn_away(self, waited_s: float) -> None:
        """Refuse those who have waited that long. In an outage, each would use up a timeout in turn."""
        with self._lock:
            before_s = time.monotonic() - waited_s
            for scope, ticket in self.waiting.entries():
                if ticket.since_s < before_s:
                    self.waiting.remove(scope, ticket)
                    ticket.refuse()

    def _withdraw(self, scope: str, ticket: _Ticket) -> bool:
        with self._lock:
            if ticket.admitted is None:
                self.waiting.remove(scope, ticket)
            return bool(ticket.admitted)


class Budget:
    """Bytes that requests hold in memory. A scope may hold as much as is still free, and so at most half."""

    def __init__(self, capacity_bytes: int) -> None:
        self._free_bytes = capacity_bytes
        self._held_bytes: dict[str, int] = {}
        self._lock = threading.Lock()

    def grow(self, scope: str, from_bytes: int, to_bytes: int) -> None:
        """Raises Unavailable if one request may not hold `to_bytes` in place of `from_bytes`."""
        more_bytes = to_bytes - from_bytes
        with self._lock:
            held_bytes = self._held_bytes.get(scope, 0) + more_bytes
            # Or a body over half the capacity would be told for ever to retry.
            alone = held_bytes == to_bytes and len(self._held_bytes) == bool(from_bytes)
            if held_bytes > self._free_bytes - more_bytes and not alone:
                raise Unavailable("Too many large requests are in progress. Retry under the same key.")
            self._held_bytes[scope] = held_bytes
            self._free_bytes -= more_bytes

    def release(self, scope: str, size_bytes: int) -> None:
        with self._lock:
            self._free_bytes += size_bytes
            if left_bytes := self._held_bytes.pop(scope) - size_bytes:
                self._held_bytes[scope] = left_bytes
