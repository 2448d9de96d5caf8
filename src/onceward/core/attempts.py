"""The life of each transaction that one piece of work needs: admission, retries, commit and clean-up.

    begin ──> the work ──> commit ──> done
      ^          │            │
      └──────────┴────────────┘  a serialization failure, a bounded number of times

Whatever goes wrong before COMMIT is sent has committed nothing, and is Unavailable or the work's own error.
Once it is sent, only the server's refusal proves a rollback; silence is OutcomeUnknown.
"""

import logging
import math
import random
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import cast

from onceward.core.errors import OncewardError, OutcomeUnknown, Unavailable
from onceward.core.faults import explain, unreachable
from onceward.core.gate import Gate
from onceward.core.ports import Fault, Link, Mode
from onceward.core.records import BUSY, Claim, Record
from onceward.core.runner import Operation, Runner
from onceward.core.signals import Ending, Trace
from onceward.core.store import PURGE_BATCH_ROWS, Store
from onceward.core.transaction import (
    CLEANUP_TIMEOUT_S,
    KeyTaken,
    NestedTransaction,
    Phase,
    Transaction,
    current,
)
from onceward.core.transient import Transient
from onceward.core.watchdog import TICK_S, WATCHDOG

log = logging.getLogger("onceward")


DATABASE_TIMEOUT_S = 4.0  # for Onceward's own statements, beyond any wait for a lock
_GRACE_S = 2 * TICK_S  # the watchdog goes first: a cancelled driver would wait for the silent server again
_OUTAGE_PATIENCE_S = 2.0  # how long to queue for, or try other connections to, a database that is failing
_CONFLICTS_BEFORE_RUNNING_ALONE = 2
_PURGE_MODE = Mode("read-committed")
_UNCONFIRMED = attrgetter("unconfirmed")


class Attempts(Transient):
    """Call `begin`, then end that attempt with `commit`, `fail` or `finish`. Always `close`."""

    store: Store
    runner: Runner
    _scope: str
    _mode: Mode
    gate: Gate | None = None  # given, if `_scope` has entered it already
    # What `claim_late` will probably be asked for. Claiming it as the transaction begins saves a round trip.
    likely: Claim | None = None
    _likely_found: Record | None = BUSY
    _likely_until_s: float = 0.0
    outer: Transaction | None = None
    transaction: Transaction = cast(Transaction, None)  # until `begin`
    _failures: int = 0
    _link: Link | None = None
    _trace: Trace | None = None
    _active: bool = False
    _unconfirmed: bool = False
    _committed: bool = False

    def __post_init__(self) -> None:
        self.outer = current(self.store.driver.source)

    async def begin(self, claims: Sequence[Claim], *, expects_record: bool = False) -> list[Record | None]:
        store, runner, started_s = self.store, self.runner, time.monotonic()
        limit_s = _claim_limit_s(self._mode)
        while True:
            if store.start_trace:
                self._trace = store.start_trace()
            if not (self.outer or self.gate):
                gate = store.read_gate if self._mode.read_only else store.write_gate
                self.gate = await gate.enter(runner, self._scope)
            try:
                with runner.limit(limit_s + _GRACE_S):
                    return await runner.io(self._begin(claims, expects_record, limit_s))
            except Exception as error:
                # A pooled connection may have died while idle. Nothing has run, so try another.
                stale = self._link is not None and self._fault(error) is Fault.LOST
                if self._link is None:
                    self._turn_away()
                elif self._link.cut and time.monotonic() - started_s > _OUTAGE_PATIENCE_S:
                    stale = False
                if isinstance(error, TimeoutError):
                    await self._end(discard=True)
                    raise unreachable() from error
                if stale and self._count_failure():
                    await self._discard_keeping_place()
                elif not await self.fail(error, ours=True):
                    raise

    async def _discard_keeping_place(self) -> None:
        """After a failover a whole pool is stale, and queueing again for each connection would add up."""
        gate, self.gate = self.gate, None
        try:
            await self._end(discard=True)
        finally:
            self.gate = gate

    async def _begin(
        self, claims: Sequence[Claim], expects_record: bool, limit_s: float
    ) -> list[Record | None]:
        store, mode, link = self.store, self._mode, None
        if outer := self.outer:
            transaction: Transaction = NestedTransaction(
                outer.store, outer.link, outer.link.new_hooks(), outer=outer
            )
        else:
            self._link = link = await store.driver.connect(read_only=mode.read_only)
            link.on_lost, link.deadline_s = self._leave_gate, time.monotonic() + limit_s
            WATCHDOG.watch(link, store.dialect.ping)
            transaction = Transaction(store, link, link.new_hooks())
        self.transaction, self._active = transaction, True
        if self.likely and not claims:
            (self._likely_found,), found = await transaction.claim(mode, (self.likely,)), []
            self._likely_until_s = time.monotonic() + mode.claim_timeout_ms / 2000
        else:
            found = await transaction.claim(_expecting_record(mode) if expects_record else mode, claims)
        if link:
            if link.start:
                link.start(transaction)
            link.deadline_s = math.inf
        if self._trace:
            self._trace.claimed(claims, found)
        self._unconfirmed = mode.read_only or (any(found) and any(map(_UNCONFIRMED, filter(None, found))))
        return found

    async def claim_late(self, claim: Claim) -> Record | None:
        """Claim in a transaction that began without a key. On an error, call `fail`."""
        if (record := self._found_early(claim)) is BUSY:
            self._allow(limit_s := _claim_limit_s(self._mode))
            with self.runner.limit(limit_s + _GRACE_S):
                record = await self.runner.io(self.transaction.claim_late(claim))
            self._allow(math.inf)
        if self._trace:
            self._trace.claimed((claim,), (record,))
        self._unconfirmed = record is not None and record.unconfirmed
        return record

    def holds_already(self, claim: Claim) -> bool:
        return self._found_early(claim) is None

    def _found_early(self, claim: Claim) -> Record | None:
        """BUSY means ask again, which is also how a claim that may have lapsed since is found out."""
        if claim != self.likely or time.monotonic() > self._likely_until_s:
            return BUSY
        return BUSY if self.transaction.fault or self.transaction.link.broken() else self._likely_found

    async def run_own[T](self, statements: Operation[T]) -> T:
        """Run Onceward's own statements, and do not wait for ever on a server that has gone silent."""
        self._allow(limit_s := _claim_limit_s(self._mode))
        try:
            with self.runner.limit(limit_s):
                return await self.runner.io(statements)
        except TimeoutError:
            self.transaction.fault = Fault.LOST
            raise

    def _allow(self, seconds: float) -> None:
        if self._link:
            self._link.deadline_s = time.monotonic() + seconds

    def _turn_away(self) -> None:
        if self.gate:
            self.gate.turn_away(_OUTAGE_PATIENCE_S)

    async def commit(self, results: Sequence[tuple[Claim, bytes]]) -> bool:
        """Commit the work with its records. False means that it rolled back and should run again."""
        transaction = self.transaction
        if transaction.fault:
            return not await self.fail(None)
        self._committed = False
        try:
            with self.runner.limit(DATABASE_TIMEOUT_S + _GRACE_S):
                await self.runner.io(self._commit(results))
        except Exception as error:
            if self._committed:  # only the housekeeping after it failed
                self._end_trace("committed")
                if self.store.classify(error) is not Fault.CONTENDED:  # else it gave way to another writer
                    log.warning("Purging expired records failed: %s", type(error).__name__)
                await self._end(discard=True)
            elif isinstance(error, TimeoutError | OutcomeUnknown):
                self._end_trace("unknown" if transaction.commit_sent else "rolled-back")
                await self._end(discard=True)
                if not transaction.commit_sent:
                    raise unreachable() from error
                self.store.counts["unknown_commits"] += 1
                raise transaction.outcome_unknown() from error
            elif await self.fail(error, ours=True):
                return False
            else:
                raise
        self._leave_gate()
        if self._trace:
            self._end_trace("committed")
        if transaction.hooks:
            await self._run_hooks(transaction)
        return True

    async def _commit(self, results: Sequence[tuple[Claim, bytes]]) -> None:
        transaction, link = self.transaction, self._link
        if link:
            link.deadline_s = time.monotonic() + DATABASE_TIMEOUT_S
        await transaction.complete(results)
        transaction.phase, self._active = Phase.ANSWERED, False
        if self._unconfirmed and link and not results:  # a commit that wrote has waited for the standby
            await self._confirm(link)
        self._committed = True
        if link is None:
            return
        if link.resets:
            await link.reset()
        if results and self.store.purge_due(len(results)):
            await link.begin(_PURGE_MODE)
            self.store.counts["purged"] += await self.store.dialect.purge(link, PURGE_BATCH_ROWS)
            await link.commit()
        await self._release(link)

    async def _run_hooks(self, transaction: Transaction) -> None:
        for hook in transaction.hooks:
            try:
                await self.runner.io(self.store.runner.call(hook))
            except Exception as error:  # its message may quote a key or a body
                frames = "".join(traceback.format_tb(error.__traceback__))
                log.error(
                    "An on-commit hook failed with %s. The commit stands.\n%s", type(error).__name__, frames
                )

    async def fail(self, error: Exception | None, *, ours: bool = False) -> bool:
        """Roll back. True means run again; False, that the failure is the work's own and stands.

        `ours` says that Onceward's own statement raised `error`.
        """
        fault = self._fault(error)
        await self._end(discard=fault is Fault.LOST)
        if fault is Fault.CONFLICT:
            if self.outer is not None:
                self.outer.fault = fault
            if not self._count_failure():
                raise Unavailable(
                    "The transaction kept conflicting with others, and rolled back. Retry under the same key."
                ) from error
            self.store.counts["retries"] += 1
            if self._failures >= _CONFLICTS_BEFORE_RUNNING_ALONE:
                self._mode = self._mode._replace(alone=True)
            await self.runner.sleep(random.uniform(0, min(0.001 * 2**self._failures, 0.05)))
            return True
        if replacement := explain(fault, ours):
            raise replacement from error
        return False

    async def finish(self) -> None:
        """End an attempt that has nothing to commit. What it read is then safe to tell a client."""
        try:
            with self.runner.limit(DATABASE_TIMEOUT_S + _GRACE_S):
                await self.runner.io(self._finish())
        except Exception as error:
            await self._end(discard=True)
            raise unreachable() from error
        self._leave_gate()
        self._end_trace("nothing-to-do")

    async def _finish(self) -> None:
        self.transaction.phase, self._active = Phase.ANSWERED, False
        self._allow(DATABASE_TIMEOUT_S)
        await self.transaction.rollback()
        if link := self._link:
            await link.reset()
            if self._unconfirmed:
                await self._confirm(link)
            await self._release(link)

    async def _confirm(self, link: Link) -> None:
        try:
            await self.store.dialect.confirm(link)
        except Exception as error:
            raise self.transaction.outcome_unknown() from error

    async def look_up(self, claims: Sequence[Claim]) -> list[Record | None]:
        """What stands for each key now, in a snapshot newer than any earlier attempt's."""
        found = await self.begin(claims)
        await self.finish()
        return found

    async def close(self) -> None:
        if self._active or self._link or self.gate or self._trace:
            await self._end()

    def _fault(self, error: Exception | None) -> Fault | None:
        if self._link is not None and (self._link.cut or self._link.broken()):
            return Fault.LOST
        if isinstance(error, KeyTaken):
            return Fault.CONFLICT
        if self._active and self.transaction.fault:
            return self.transaction.fault
        return None if error is None or isinstance(error, OncewardError) else self.store.classify(error)

    def _count_failure(self) -> bool:
        self._failures += 1
        return self.outer is None and self._failures < self.store.settings.max_attempts

    def _end_trace(self, ending: Ending) -> None:
        if self._trace:
            self._trace.end(ending)
            self._trace = None

    async def _end(self, *, discard: bool = False) -> None:
        self._end_trace("rolled-back")
        if self._active:
            self.transaction.phase = Phase.ABANDONED
        if self.outer is not None:
            if self._active:
                self._active = False
                await self.runner.io(self.transaction.rollback())
            return
        if self._link and (self._link.cut or time.monotonic() > self._link.deadline_s):
            self._turn_away()
        self._allow(CLEANUP_TIMEOUT_S)
        # Detached first, so that a second cancellation cannot release anything twice.
        link, gate = self._link, self.gate
        self._link, self.gate, self._active = None, None, False
        held = link is not None and bool(self.transaction.blocks)
        await self.runner.shield(self._clean_up(link, gate, discard, held))

    async def _clean_up(self, link: Link | None, gate: Gate | None, discard: bool, held: bool) -> None:
        try:
            if link is None:
                return
            if not discard:
                with suppress(Exception):
                    with self.runner.limit(CLEANUP_TIMEOUT_S + _GRACE_S):
                        await self.runner.io(_roll_back(link, held))
                    return
            WATCHDOG.unwatch(link)
            with suppress(Exception):
                await self.runner.io(link.discard())
        finally:
            if gate:
                gate.leave(self._scope)

    def _release(self, link: Link) -> Operation[None]:
        self._link = None
        link.on_lost = None  # a reference cycle would leave every request to the garbage collector
        link.wanted = self.gate is not None and self.gate.has_others()
        WATCHDOG.unwatch(link)
        return link.discard() if self.transaction.blocks and not link.revocable else link.release()

    def _leave_gate(self) -> None:
        gate, self.gate = self.gate, None
        if gate:
            gate.leave(self._scope)


@lru_cache(64)
def _claim_limit_s(mode: Mode) -> float:
    return DATABASE_TIMEOUT_S + mode.lock_timeout_ms / 1000


@lru_cache(64)
def _expecting_record(mode: Mode) -> Mode:
    return mode._replace(expects_record=True)


async def _roll_back(link: Link, held: bool) -> None:
    # A thread that still holds the connection would write outside any transaction after a ROLLBACK.
    if held and not link.revocable:
        WATCHDOG.unwatch(link)
        return await link.discard()
    await link.rollback()
    await link.reset()
    WATCHDOG.unwatch(link)
    return await link.release()
