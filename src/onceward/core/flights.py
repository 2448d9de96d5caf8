"""The keys in flight in this process, so that many copies of one key need only one connection."""

import sys
import threading
import time
from array import array
from collections import Counter

from onceward.core.gate import FairQueue, overloaded
from onceward.core.records import Identity, Record
from onceward.core.runner import Runner, Signal
from onceward.core.transient import Transient

_REMEMBERED_KEYS = 1 << 15
_REFUSED = Record("busy")  # told apart by identity


class Flight(Transient, gc=False):
    # The leader holds the key, or saw another process hold it. Later, it may have lost its claim.
    busy_until_s: float = 0.0


class _Follower(Transient):
    signal: Signal
    waiting: bool = True
    record: Record | None = None

    def wake(self, record: Record | None) -> None:
        self.record, self.waiting = record, False
        self.signal.set()


class Flights:
    """An optimisation only: the database has the last word on every key."""

    def __init__(self, max_followers: int, counts: Counter[str]) -> None:
        self._flights: dict[Identity, Flight] = {}
        self._followers: FairQueue[_Follower] = FairQueue(max_followers)
        self._counts = counts
        self.gathered: dict[object, Identity] = {}  # what waits for a batch, or is in one
        self._lock = threading.Lock()
        self._completed = array("q", [0]) * _REMEMBERED_KEYS  # hashes, each until a later key takes its place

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
        """Wait for the leader. Gives the committed record that it made or found; given None, try to `lead`.

        When too many wait, the key with most copies loses one to Unavailable.
        """
        follower = _Follower(runner.signal())
        with self._lock:
            if identity not in self._flights:
                return None
            if refused := self._followers.push(identity, follower):
                refused.wake(_REFUSED)
        try:
            await follower.signal.wait(timeout_s)
        except BaseException:
            with self._lock:
                if follower.waiting:
                    self._followers.remove(identity, follower)
                elif follower.record is None:
                    self._wake(identity, None)  # its turn to lead passes on
            raise
        with self._lock:
            if follower.waiting:
                self._followers.remove(identity, follower)
        if follower.record is _REFUSED:
            self._counts["overloads"] += 1
            raise overloaded()
        return follower.record

    def land(self, identity: Identity, record: Record | None) -> None:
        with self._lock:
            del self._flights[identity]
            if record:
                mark = hash(identity)
                self._completed[mark % _REMEMBERED_KEYS] = mark
            if self._followers.size:
                self._wake(identity, record)

    def _wake(self, identity: Identity, record: Record | None) -> None:
        """Without a record only one can go on. Waking all would take time in the square of their number."""
        for follower in self._followers.take_from(identity, sys.maxsize if record else 1):
            follower.wake(record)
