"""The keys in flight in this process, so that many copies of one key need only one connection."""

import threading
import time

from onceward.core.records import Identity, Record
from onceward.core.runner import Runner, Signal

_REMEMBERED_KEYS = 1 << 15


class Flight:
    __slots__ = ("busy_until_s", "followers", "record")

    def __init__(self) -> None:
        # The leader holds the key, or saw another process hold it. Later, it may have lost its claim.
        self.busy_until_s = 0.0
        self.followers: set[Signal] = set()
        self.record: Record | None = None


class Flights:
    """An optimisation only: the database has the last word on every key."""

    def __init__(self) -> None:
        self._flights: dict[Identity, Flight] = {}
        self.gathered: dict[object, Identity] = {}  # what waits for a batch, or is in one
        self._lock = threading.Lock()
        self._completed = [0] * _REMEMBERED_KEYS  # hashes; a later key may take an earlier one's place

    def seen_completed(self, identity: Identity) -> bool:
        mark = hash(identity)
        return self._completed[mark % _REMEMBERED_KEYS] == mark

    def busy(self, identity: Identity) -> bool:
        flight = self._flights.get(identity)
        return flight is not None and flight.busy_until_s > time.monotonic()

    def wanted(self, identity: Identity) -> bool:
        """Whether an attempt is on its way, perhaps only to find a record."""
        return identity in self._flights or identity in list(self.gathered.values())

    def lead(self, identity: Identity) -> Flight | None:
        """The new flight, which the caller must `land`, or None if the key already has a leader."""
        flight = Flight()
        return flight if self._flights.setdefault(identity, flight) is flight else None

    async def follow(self, runner: Runner, identity: Identity, timeout_s: float) -> Record | None:
        """Wait for the leader. Gives the committed record that it made or found, if any."""
        signal = runner.signal()
        with self._lock:
            if (flight := self._flights.get(identity)) is None:
                return None
            flight.followers.add(signal)
        try:
            await signal.wait(timeout_s)
        finally:
            with self._lock:
                flight.followers.discard(signal)
        return flight.record

    def land(self, identity: Identity, record: Record | None) -> None:
        with self._lock:
            flight = self._flights.pop(identity)
            flight.record = record
            if record:
                mark = hash(identity)
                self._completed[mark % _REMEMBERED_KEYS] = mark
            for signal in flight.followers:
                signal.set()
