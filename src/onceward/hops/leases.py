"""Holding a key with a lease, for work whose effects no rollback can undo.

The pending record is committed before the work starts, so it outlives a crash. Each later write renews the
lease, and commits only if the row is as this holder last left it. Whoever takes the key over changes the row,
and so fences the old holder. Clocks decide only when a take-over is allowed, and only the database's is read.

    free ──start──> pending ──complete──> completed
      ^              │  ^ │
      └─nothing done─┘  │ └──a repeat is not known to be safe──> parked
                        └───resolved, or its own holder reports───┘
"""

import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Self

from onceward.core.attempts import Attempts
from onceward.core.errors import OutcomeUnknown, SetupError, Unavailable
from onceward.core.protocol import Turn, Work, answer_from, call_inside
from onceward.core.records import Claim, Record
from onceward.core.runner import Runner
from onceward.core.store import Store
from onceward.core.transaction import CURRENT, Phase, current, ended_early
from onceward.hops.lease_rows import Lease, LeaseRows, Reason

log = logging.getLogger("onceward")


_LONGEST_PAUSE_MS = 3_600_000
_COMPLETION_PAUSES_S = (0.05, 0.5)


class Fenced(Exception):
    """The operation has passed to another worker, or was resolved."""


def refuse_transaction(store: Store, what: str) -> None:
    transaction = current(store.driver.source) or CURRENT.get()
    while transaction is not None:
        if transaction.phase is not Phase.ANSWERED:
            raise SetupError(
                f"{what} cannot run inside a transaction: a rollback would erase the record of a call that "
                'was made. Run it outside once.run(), any atomic() and routes with effects="database".'
            )
        transaction = transaction.enclosing


def unfinished_error(key: str) -> OutcomeUnknown:
    return OutcomeUnknown(
        "The operation has begun and may have taken effect. Retry under the same key; do not use a new one.",
        key,
    )


class Leases:
    """Transactions on the leases of one store."""

    def __init__(
        self,
        store: Store,
        runner: Runner,
        scope: str = "",
        *,
        reading: bool = False,
    ) -> None:
        self.store, self.runner = store, runner
        self._scope = scope
        apart = reading and store.driver.readers is not None  # so that a poll takes no write lock on SQLite
        self._own_mode = store.mode._replace(isolation="read-committed", read_only=apart)

    def attempts(self, *, own: bool = True) -> Attempts:
        mode = self._own_mode if own else self.store.mode
        return Attempts(self.store, self.runner, self._scope, mode)

    def rows(self, attempts: Attempts) -> LeaseRows:
        return LeaseRows(self.store.dialect, attempts.transaction.link, nested=attempts.outer is not None)

    async def transact[T](
        self,
        change: Callable[[LeaseRows], Awaitable[T]],
        *,
        work: Work | None = None,
        results: Sequence[tuple[Claim, bytes]] = (),
    ) -> T:
        """Commit the application's `work`, `change` and `results` together."""
        attempts = self.attempts(own=work is None)

        async def apply() -> T:
            link = attempts.transaction.link
            if not link.in_transaction() and not link.broken():  # the change would commit by itself
                raise ended_early()
            return await change(self.rows(attempts))

        try:
            while True:
                await attempts.begin(())
                ours = False
                try:
                    if work:
                        await call_inside(attempts, work)
                    ours = True
                    value = await attempts.run_own(apply())
                except Exception as error:
                    if await attempts.fail(error, ours=ours):
                        continue
                    raise
                if await attempts.commit(results):
                    return value
        finally:
            await attempts.close()


class Holder:
    """One attempt at one operation. `lease` is what it knows, which may be ahead of what is stored."""

    def __init__(self, leases: Leases, lease: Lease, lease_ms: int) -> None:
        self.leases, self.lease, self.lease_ms = leases, lease, lease_ms
        self.held = False  # true from when a write that names this holder may have committed
        self.resumed = False
        self._token = secrets.token_hex(8)

    async def start(self, rows: LeaseRows) -> None:
        self.lease.holder, self.held = self._token, True
        await rows.add(self.lease, self.lease_ms)

    async def take_over(self, rows: LeaseRows, *, max_runs: int | None = None) -> bool | Reason:
        """Whether it got the lease, or why it parked the operation. Only a completer gives `max_runs`."""
        found = await rows.read(self.lease.claim.identity)
        if found is None or found.parked_reason:
            return False
        if not found.due and (found.holder or max_runs):  # a client need not wait out a completer's pause
            return False
        if not max_runs and found.claim.fingerprint != self.lease.claim.fingerprint:
            return False
        reason = found.doubt or ("keeps-failing" if max_runs and found.completer_runs >= max_runs else None)
        if reason:
            return await rows.park(found, reason) and reason
        found.holder = self._token
        found.completer_runs += bool(max_runs)
        if not await rows.take(found, self.lease_ms):
            return False
        found.revision += 1
        self.lease, self.held, self.resumed = found, True, True
        return True

    async def write(
        self,
        journal: Callable[[], bytes],
        open_call: str | None,
        *,
        repeat_for_ms: int | None = None,
        work: Work | None = None,
    ) -> None:
        """Renew the lease and store progress, in one commit with `work`.

        `repeat_for_ms` comes with a call that is newly open, and is not above zero if it cannot be repeated.
        """
        repeat = "as before" if repeat_for_ms is None else "for a time" if repeat_for_ms > 0 else "never"

        async def change(rows: LeaseRows) -> bytes:
            written = journal()
            changes = {"journal": written, "open_call": open_call, "repeat": repeat}
            if not await rows.write(self.lease, self.lease_ms, repeat_for_ms=repeat_for_ms or 0, **changes):
                raise Fenced
            return written

        self.lease.journal = await self.leases.transact(change, work=work)
        self.lease.open_call = open_call
        self.lease.revision += 1

    async def complete(self, result: bytes) -> None:
        async def remove(rows: LeaseRows) -> None:
            if not await rows.remove(self.lease):
                raise Fenced

        # Only this process knows the result, so it is worth more than one try.
        for pause_s in (*_COMPLETION_PAUSES_S, None):
            try:
                await self.leases.transact(remove, results=((self.lease.claim, result),))
                break
            except Unavailable, OutcomeUnknown:
                if pause_s is None:
                    raise
                await self.leases.runner.sleep(pause_s)
        self.held = False
        self.leases.store.counts["runs"] += 1

    async def release(self, reason: Reason | None = None, *, free: bool = False) -> bool:
        """End the attempt: free the key, park it, or leave it to be resumed. False if that was not stored."""
        if not self.held:
            return False
        self.held, lease = False, self.lease
        pause_ms = min(1000 << min(lease.completer_runs, 32), _LONGEST_PAUSE_MS)

        async def change(rows: LeaseRows) -> bool:
            if await (rows.remove(lease) if free else rows.put_down(lease, pause_ms, reason)):
                return True
            await rows.let_go(lease)
            return False

        try:
            stored = await self.leases.runner.shield(self.leases.transact(change))
        except Unavailable, OutcomeUnknown:
            return False  # the lease will run out instead
        if stored and reason and not free:
            self.note_parked(reason)
        return stored

    def note_parked(self, reason: Reason) -> None:
        self.leases.store.counts["parked"] += 1
        log.warning("An operation of %r was parked: %s.", self.lease.claim.operation, reason)

    async def answer_elsewhere(self) -> bytes:
        """For a holder that was fenced. It never starts again, because its own call may have succeeded."""
        claim, attempts = self.lease.claim, self.leases.attempts()
        try:
            (record,) = await attempts.look_up((claim,))
        except Unavailable as error:
            raise unfinished_error(claim.key) from error
        finally:
            await attempts.close()
        if record is None or record.result is None or record.fingerprint != claim.fingerprint:
            raise unfinished_error(claim.key)
        return answer_from(self.leases.store.counts, claim, record)


class LeaseTurn(Turn, kw_only=True):
    """Waits for a key as any caller does. When `claim` gives None, `holder` has a committed lease on it."""

    holder: Holder

    @classmethod
    def of(cls, holder: Holder, wait_s: float) -> Self:
        return cls(holder.leases.attempts(), holder.lease.claim, wait_s, holder=holder)

    async def _try(self, claim: Claim) -> Record | None:
        attempts, holder = self._attempts, self.holder
        fresh = holder.lease
        while True:
            holder.lease, holder.held, holder.resumed = fresh, False, False
            (record,) = await attempts.begin((claim,))
            rows = holder.leases.rows(attempts)
            got: bool | Reason = record is None
            try:
                if record is None:
                    await attempts.run_own(holder.start(rows))
                elif record.state == "pending":
                    got = await attempts.run_own(holder.take_over(rows))
            except Exception as error:
                holder.held = False
                if await attempts.fail(error, ours=True):
                    continue
                raise
            if got is False:
                await attempts.finish()
                return record
            if not await attempts.commit(()):
                continue
            if got is True:
                return None
            holder.note_parked(got)
            return Record("parked", claim.fingerprint)

    def completed(self, result: bytes) -> None:
        """Tell the copies that wait in this process."""
        self._land(Record("completed", self.holder.lease.claim.fingerprint, result))
