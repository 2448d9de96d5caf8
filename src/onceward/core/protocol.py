"""The claim protocol for one key.

A key is free, held, or completed. Holding it is a lock inside the transaction that does the work, and
completing it is a row written by that same transaction. So there is no state between "nothing happened"
and "effect and record are both there", and a crash needs no recovery: the database drops the lock.

    free ──claim──> held ──commit──> completed ──expiry──> free
                     └───rollback or crash───> free

The lock only saves wasted work. The record's unique constraint has the last word: an attempt whose
snapshot missed the record fails to write its own, rolls back, and finds the record next time round.
For the same reason no failure is reported until a fresh look shows that the key is not completed.
"""

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import Any, Protocol, cast

from onceward.core.attempts import Attempts
from onceward.core.errors import InFlight, KeyReused, OutcomeUnknown, Unavailable
from onceward.core.flights import Flight
from onceward.core.records import (
    BUSY,
    Claim,
    KeyInfo,
    Outcome,
    Record,
    decode_result,
    describe,
    encode_result,
    replay,
)
from onceward.core.store import Store
from onceward.core.transaction import CURRENT, Transaction
from onceward.core.transient import Transient

Work = Callable[[Any], Awaitable[Any]]

_FIRST_POLL_S = 0.005
_LONGEST_POLL_S = 0.1


class KeyHolder(Protocol):
    """One caller's dealings with one key. Repeat from `claim` until something settles it. Always `close`."""

    @property
    def transaction(self) -> Transaction | None:
        """Where the work's writes go, if they commit with the key."""

    async def claim(self) -> bytes | None:
        """The recorded result, or None when the caller holds the key and should do the work."""

    async def commit(self, result: bytes) -> bool:
        """Complete the key. False means claim again."""

    async def abandon(self, error: Exception | None) -> bool:
        """Give the key up. True means claim again; False, that the failure may be reported."""

    async def close(self) -> None: ...


class Turn(Transient):
    """The `KeyHolder` for effects in the database. Without a claim it is a plain retried transaction."""

    _attempts: Attempts
    _claim: Claim | None
    _wait_s: float
    _flight: Flight | None = None  # set while this caller leads the key in this process
    _known: Record | None = None

    transaction = cast(Transaction, property(attrgetter("_attempts.transaction")))
    _store = cast(Store, property(attrgetter("_attempts.store")))

    async def claim(self) -> bytes | None:
        attempts, claim, record = self._attempts, self._claim, self._known
        if claim is None:
            await attempts.begin(())
            return None
        if record is None:
            started_s = time.monotonic()
            # Waiting would hold up an enclosing transaction.
            record = await self._try(claim) if attempts.outer or self._lead(claim) else BUSY
            if record and not attempts.outer and _in_flight(claim, record):
                record = await self._wait(claim, started_s + self._wait_s)
            if record is None:
                self._note_busy()
                return None
        self._land(record)
        return answer_from(self._store.counts, claim, record)

    async def claim_late(self, claim: Claim) -> Record | None:
        """Try once for a key in the open, keyless transaction. If refused, end that and call `claim`."""
        self._claim, attempts = claim, self._attempts
        if (
            not self._lead(claim)
            and self._store.flights.busy(claim.identity)
            and not attempts.holds_already(claim)
        ):
            return BUSY
        record = await attempts.claim_late(claim)
        if record is not None and not _in_flight(claim, record):
            self._known = record
            return record
        self._note_busy()
        return record and BUSY

    def _lead(self, claim: Claim) -> Flight | None:
        self._flight = flight = self._flight or self._attempts.store.flights.lead(claim.identity)
        return flight

    def _note_busy(self) -> None:
        """This caller holds the key, or saw another process hold it."""
        if self._flight:
            self._flight.busy_until_s = time.monotonic() + self._attempts.store.mode.claim_timeout_ms / 1000

    async def _wait(self, claim: Claim, deadline_s: float) -> Record | None:
        """For a key in flight. Its leader in this process asks the database again, and the rest follow it."""
        runner, flights = self._attempts.runner, self._store.flights
        pause_s = _FIRST_POLL_S
        await self._attempts.close()  # it may have been given a place at the gate
        while True:
            self._note_busy()
            left_s = deadline_s - time.monotonic()
            if left_s <= 0:
                # A leader that is only looking the key up does not make it "in flight".
                return BUSY if flights.busy(claim.identity) else await self._try(claim)
            if pause_s == _FIRST_POLL_S:
                self._store.counts["waits"] += 1
            if self._flight:
                await runner.sleep(min(pause_s, left_s))
            elif record := await flights.follow(runner, claim.identity, left_s):
                return record
            pause_s = min(pause_s * 2, _LONGEST_POLL_S)
            if self._lead(claim):
                record = await self._try(claim)
                if record is None or not _in_flight(claim, record):
                    return record

    async def _try(self, claim: Claim) -> Record | None:
        attempts = self._attempts
        expected = attempts.store.flights.seen_completed(claim.identity)
        (record,) = await attempts.begin((claim,), expects_record=expected)
        if record is not None:
            await attempts.finish()
        return record

    async def commit(self, result: bytes) -> bool:
        claim = self._claim
        try:
            if not await self._attempts.commit(((claim, result),) if claim else ()):
                return False
        except Unavailable, OutcomeUnknown:
            raise
        except Exception:
            if await self._completed_elsewhere():
                return False
            raise
        if claim:
            self._attempts.store.counts["runs"] += 1
            self._land(Record("completed", claim.fingerprint, result))
        return True

    async def abandon(self, error: Exception | None) -> bool:
        return await self._attempts.fail(error) or await self._completed_elsewhere()

    async def _completed_elsewhere(self) -> bool:
        if self._claim is None or self._attempts.outer is not None:
            return False
        (record,) = await self._attempts.look_up((self._claim,))
        self._known = record if record and record.state != "busy" else None
        return self._known is not None

    async def close(self) -> None:
        try:
            await self._attempts.close()
        finally:
            if self._flight:
                self._land(None)

    def _land(self, record: Record | None) -> None:
        if self._flight and self._claim:
            self._flight = None
            self._attempts.store.flights.land(self._claim.identity, None if record is BUSY else record)


def _in_flight(claim: Claim, record: Record) -> bool:
    return record.state == "busy" or (record.state == "pending" and record.fingerprint == claim.fingerprint)


def answer_from(counts: Counter[str], claim: Claim, record: Record) -> bytes:
    try:
        result = replay(claim, record)
    except (KeyReused, InFlight) as error:
        counts["mismatches" if isinstance(error, KeyReused) else "in_flight"] += 1
        raise
    counts["replays"] += 1
    return result


async def call_inside(attempts: Attempts, work: Work) -> Any:
    """Await `work(connection)` in the open transaction."""
    transaction, link = attempts.transaction, attempts.transaction.link
    transaction.touch()
    outside = CURRENT.set(transaction)
    try:
        return await work(await link.lend() if link.lend else link.connection)
    finally:
        CURRENT.reset(outside)


async def run(attempts: Attempts, work: Work, claim: Claim | None, wait_s: float) -> Outcome[Any]:
    """Do `work` unless its key is completed. Without a claim, its value is returned as it is."""
    turn = Turn(attempts, claim, wait_s)
    try:
        while (result := await turn.claim()) is None:
            try:
                value = await call_inside(attempts, work)
                result = encode_result(value, attempts.store.settings.max_result_bytes) if claim else b""
            except Exception as error:
                if await turn.abandon(error):
                    continue
                raise
            if await turn.commit(result):
                return Outcome(decode_result(result) if claim else value, replayed=False)
        return Outcome(decode_result(result), replayed=True)
    finally:
        await turn.close()


async def look_up(store: Store, claim: Claim) -> KeyInfo | None:
    """What is known of a key, here or in the database. It does not wait for one in flight."""
    if store.flights.busy(claim.identity):
        return KeyInfo("in-flight")
    wanted = store.flights.wanted(claim.identity)
    # On SQLite, only the write lock holds a key, and it does not say which.
    mode = store.mode._replace(read_only=store.dialect.name == "sqlite")
    attempts = Attempts(store, store.runner, claim.scope, mode)
    try:
        (record,) = await attempts.look_up((claim,))
    finally:
        await attempts.close()
    if record is None:
        return KeyInfo("in-flight") if wanted else None
    return describe(record)
