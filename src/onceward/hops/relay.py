"""Moves events from the outbox to a sender, at least once each.

A relay works in turns. Each is one short transaction, which records what the senders finished, renews the
leases of what they have not, and leases more. No transaction is open during a send. A relay that dies
leaves leases that run out, and one that comes back late can change only the rows that it still holds.
"""

import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from onceward.core.errors import OutcomeUnknown, SetupError, Unavailable
from onceward.core.ports import Link
from onceward.core.runner import SYNC, Signal, blocking
from onceward.core.store import PURGE_BATCH_ROWS, Store
from onceward.core.transaction import current
from onceward.db.own import own_transaction
from onceward.hops.events import Delivery
from onceward.hops.outbox_table import Due, Table
from onceward.hops.relay_policy import Failure, Policy, RelayOptions
from onceward.hops.relay_senders import Parcel, Senders

log = logging.getLogger("onceward")

_MAX_HELD_BYTES = 16 << 20
_GATHER_S = 0.01  # between turns, unless there is a backlog; it bounds the commits that a trickle costs
_OUTAGE_PAUSE_S = 1.0
_STOP_CHECK_S = 0.25
_PURGE_INTERVAL_S = 1.0
_LOG_INTERVAL_S = 10.0


class Pump:
    def __init__(
        self, store: Store, send: Callable[[Delivery], object], options: RelayOptions, running: set[Pump]
    ) -> None:
        if not callable(send):
            raise SetupError("A relay needs a function that sends one event.")
        self._store, self._running = store, running
        self._policy = policy = Policy.of(**options)
        self._senders = Senders(store.runner, send, policy, self.wake)
        self._holder = secrets.token_hex(8)
        self._held: dict[int, Parcel] = {}
        self._signal: Signal | None = None
        self._stopping = self._woken = False
        self._take_at_s = self._purge_at_s = self._log_at_s = 0.0
        self._failures_in_a_row = self._sent = self._sent_at_purge = 0

    def wake(self) -> None:
        self._woken = True
        if signal := self._signal:
            signal.set()

    def stop(self) -> None:
        self._stopping = True  # and no wake-up, whose lock the code that a signal interrupted may hold

    async def run(self, *, until_idle: bool) -> int:
        if current(self._store.driver.source):
            raise SetupError("A relay cannot run inside protected work, whose events have not committed.")
        if self in self._running:
            raise SetupError("This relay is already running. Make another one.")
        self._running.add(self)
        sent_before = self._sent
        try:
            while await self._turn_and_wait(until_idle):
                pass
        finally:
            self._running.discard(self)
            self._senders.withdraw()
        return self._sent - sent_before

    async def _turn_and_wait(self, until_idle: bool) -> bool:
        runner, policy = self._store.runner, self._policy
        self._woken, started_s = False, time.monotonic()
        if self._stopping:
            self._senders.withdraw()
        try:
            more, moved = await self._turn()
        except (Unavailable, OutcomeUnknown) as error:
            if until_idle:
                raise
            self._warn("The relay cannot reach the database, and will keep trying: %s", type(error).__name__)
            if self._stopping:
                return False
            await runner.sleep(min(_OUTAGE_PAUSE_S, policy.lease_s / 4))
            return True
        if misuse := self._senders.misuse:
            self._senders.misuse = None
            raise misuse
        busy = more or moved
        if not self._held and (self._stopping or (until_idle and not busy and started_s >= self._take_at_s)):
            return False
        if (moved and not self._held) or (more and len(self._held) <= policy.capacity // 2):
            return True
        await self._wait(
            min(policy.poll_s, policy.lease_s / 4) if self._held or until_idle else policy.poll_s
        )
        if not busy and (left_s := started_s + _GATHER_S - time.monotonic()) > 0:
            await runner.sleep(left_s)
        return True

    async def _wait(self, most_s: float) -> None:
        deadline_s, stopping = time.monotonic() + most_s, self._stopping
        while (left_s := deadline_s - time.monotonic()) > 0 and self._stopping == stopping:
            self._signal = signal = self._store.runner.signal()
            if self._woken:
                break
            await signal.wait(min(left_s, _STOP_CHECK_S))
        self._signal = None

    async def _turn(self) -> tuple[bool, bool]:
        """Says whether more events may be due at once, and whether a stream has moved on."""
        store, policy, now_s = self._store, self._policy, time.monotonic()
        if store.runner is SYNC:
            for parcel in self._held.values():
                if parcel.started_s is not None and now_s > parcel.started_s + policy.timeout_s:
                    self._senders.give_up_on(parcel)
        finished = [parcel for parcel in self._held.values() if parcel.finished]
        leaving = set(finished)
        staying = [parcel for parcel in self._held.values() if parcel not in leaving]
        renewing = [
            parcel
            for parcel in staying
            # One that has not started and whose lease ran out is given back instead.
            if parcel.leased_until_s - now_s < policy.lease_s * 2 / 3
            and (parcel.started_s is not None or parcel.leased_until_s > now_s)
        ]
        purging = now_s >= self._purge_at_s or self._sent - self._sent_at_purge >= PURGE_BATCH_ROWS // 2
        work = partial(self._exchange, finished, renewing, self._room(staying, now_s), purging)
        taken, more = await own_transaction(store, work)
        if purging:
            self._purge_at_s, self._sent_at_purge = now_s + _PURGE_INTERVAL_S, self._sent
        for parcel in renewing:
            parcel.leased_until_s = now_s + policy.lease_s
        self._account_for(finished, now_s)
        parcels = [self._parcel(each, now_s) for each in taken]
        self._held.update((parcel.seq, parcel) for parcel in parcels)
        self._senders.add(parcels)
        return more, any(parcel.delivery.stream is not None for parcel in finished)

    def _room(self, staying: list[Parcel], now_s: float) -> tuple[int, int]:
        if self._stopping or now_s < self._take_at_s or self._senders.stuck:
            return 0, 0
        held_bytes = sum(len(each.delivery.body) for each in staying)
        return self._policy.capacity - len(staying), _MAX_HELD_BYTES - held_bytes

    async def _exchange(
        self, finished: list[Parcel], renewing: list[Parcel], room: tuple[int, int], purging: bool, link: Link
    ) -> tuple[list[Due], bool]:
        table, policy = Table(self._store.dialect, link), self._policy
        lease = {"holder": self._holder, "lease_ms": round(policy.lease_s * 1000)}
        await table.plan()
        await self._record(table, finished)
        await table.change("renew", [parcel.seq for parcel in renewing], **lease)
        if purging:
            await table.purge(PURGE_BATCH_ROWS + 2 * len(finished))
        if min(room) <= 0:
            return [], False
        taken, more = await table.take(policy.destination, *room)
        # Its own lease ran out on an event that it is still sending.
        sending = self._held.keys() - {parcel.seq for parcel in finished}
        taken = [each for each in taken if each.seq not in sending]
        remembered_ms = round(policy.remembered_s * 1000)
        await table.change("lease", [each.seq for each in taken], **lease, remembered_ms=remembered_ms)
        return taken, more

    async def _record(self, table: Table, finished: list[Parcel]) -> None:
        holder = self._holder
        sent = [parcel for parcel in finished if parcel.started_s is not None and not parcel.failure]
        unsent = [parcel.seq for parcel in finished if parcel.started_s is None and not parcel.failure]
        retention_ms = self._store.settings.retention_ms
        await table.change("sent", [parcel.seq for parcel in sent], holder=holder, retention_ms=retention_ms)
        await table.free_next([parcel.seq for parcel in sent if parcel.delivery.stream is not None])
        await table.change("give_back", unsent, holder=holder)
        failed: defaultdict[Failure, list[int]] = defaultdict(list)
        for parcel in finished:
            if parcel.failure:
                failed[parcel.failure].append(parcel.seq)
        for (error, delay_ms), seqs in failed.items():
            if delay_ms is None:
                await table.change("park", seqs, holder=holder, error=error)
            else:
                await table.change("retry", seqs, holder=holder, error=error, delay_ms=delay_ms)

    def _account_for(self, finished: list[Parcel], now_s: float) -> None:
        counts, sent_before, parked = self._store.counts, self._sent, 0
        for parcel in finished:
            del self._held[parcel.seq]
            if parcel.failure is None:
                self._sent += parcel.started_s is not None
                continue
            counts["send_failures"] += 1
            self._failures_in_a_row += 1
            parked += parcel.failure.delay_ms is None
            self._warn("Sending an event to %r failed: %s", self._policy.destination, parcel.failure.error)
        if parked:
            counts["events_parked"] += parked
            log.error("Parked %d of the outbox's events. See `onceward events list --state parked`.", parked)
        counts["events_sent"] += self._sent - sent_before
        if self._sent > sent_before:
            self._failures_in_a_row = 0
        elif self._failures_in_a_row >= self._policy.capacity:
            # The receiver seems to be down. A long backlog must not flood it, or the database.
            self._failures_in_a_row, self._take_at_s = 0, now_s + _OUTAGE_PAUSE_S

    def _parcel(self, due: Due, now_s: float) -> Parcel:
        """`now_s` is from before the turn, so each deadline here is earlier than the database's."""
        return Parcel(
            due.seq,
            Delivery(due.id, due.type, bytes(due.body or b""), due.stream, due.attempts + 1),
            leased_until_s=now_s + self._policy.lease_s,
            trying_since_s=now_s - int(due.tried_for_ms or 0) / 1000,
            safe_until_s=math.inf if due.safe_for_ms is None else now_s + int(due.safe_for_ms) / 1000,
        )

    def _warn(self, message: str, *values: object) -> None:
        if (now_s := time.monotonic()) >= self._log_at_s:
            self._log_at_s = now_s + _LOG_INTERVAL_S
            log.warning(message, *values)


class AsyncRelay:
    """Made by `AsyncOutbox.relay`."""

    def __init__(self, pump: Pump) -> None:
        self._pump = pump

    async def run(self) -> None:
        """Send events until `stop`, through any outage of the receiver or the database."""
        await self._pump.run(until_idle=False)

    async def drain(self) -> int:
        """Send until no event is due, and say how many were accepted. For tests and scheduled jobs."""
        return await self._pump.run(until_idle=True)

    def stop(self) -> None:
        """Make `run` return when the sends under way have ended. Any thread or signal handler may call it."""
        self._pump.stop()


class Relay:
    """Made by `Outbox.relay`."""

    def __init__(self, pump: Pump) -> None:
        self._pump = pump

    run = blocking(AsyncRelay.run)
    drain = blocking(AsyncRelay.drain)

    def stop(self) -> None:
        """Make `run` return when the sends under way have ended. Any thread or signal handler may call it."""
        self._pump.stop()
