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
from typing import Any, Protocol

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


class Turn:
    """The `KeyHolder` for effects in the database. Without a claim it is a plain retried transaction."""

    def __init__(self, attempts: Attempts, claim: Claim | None, wait_s: float) -> None:
        self._attempts, self._store = attempts, attempts.store
        self._claim, self._wait_s = claim, wait_s
        self._flight: Flight | None = None  # set while this caller leads the key in this process
        self._known: Record | None = None

    @property
    def transaction(self) -> Transaction:
        return self._attempts.transaction

    async def claim(self) -> bytes | None:
        claim = self._claim
        if claim is None:
            await self._attempts.begin(())
            return None
        record = self._known or await self._hold_or_find(claim)
        if record is None:
            return None
        self._land(record)
        return answer_from(self._store.counts, claim, record)

    async def claim_late(self, claim: Claim) -> Record | None:
        """Try once for a key in the open, keyless transaction. If refused, end that and call `claim`."""
        flights = self._store.flights
        self._claim, self._flight = claim, flights.lead(claim.identity)
        if self._flight is None and flights.busy(claim.identity) and not self._attempts.holds_already(claim):
            return BUSY
        record = await self._attempts.claim_late(claim)
        if record is not None and not _in_flight(claim, record):
            self._known = record
            return record
        if self._flight:
            self._flight.busy_until_s = time.monotonic() + self._store.mode.claim_timeout_ms / 1000
        return record and BUSY

    async def _hold_or_find(self, claim: Claim) -> Record | None:
        attempts, flights = self._attempts, self._store.flights
        if attempts.outer is not None:  # waiting would hold up the enclosing transaction
            return await self._try(claim)
        deadline_s = time.monotonic() + self._wait_s
        pause_s = _FIRST_POLL_S
        while True:
            self._flight = self._flight or flights.lead(claim.identity)
            if self._flight:
                record = await self._try(claim)
                if record is not None and not _in_flight(claim, record):
                    return record
                self._flight.busy_until_s = time.monotonic() + self._store.mode.claim_timeout_ms / 1000
                if record is None:
                    return None
            left_s = deadline_s - time.monotonic()
            if left_s <= 0:
                # A leader that is only looking the key up does not make it "in flight".
                return BUSY if flights.busy(claim.identity) else await self._try(claim)
            if pause_s == _FIRST_POLL_S:
                self._store.counts["waits"] += 1
            if self._flight:
                await attempts.runner.sleep(min(pause_s, left_s))
            elif record := await flights.follow(attempts.runner, claim.identity, left_s):
                return record
            pause_s = min(pause_s * 2, _LONGEST_POLL_S)

    async def _try(self, claim: Claim) -> Record | None:
        expected = self._store.flights.seen_completed(claim.identity)
        (record,) = await self._attempts.begin((claim,), expects_record=expected)
        if record is not None:
            await self._attempts.finish()
        return record

    async def commit(self, result: bytes) -> bool:
        claim = self._claim
        try:
            if not await self._attempts.commit(((claim, result),) if claim else ()):
                return False
        except (Unavailable, OutcomeUnknown):
            raise
        except Exception:
            if await self._completed_elsewhere():
                return False
            raise
        if claim:
            self._store.counts["runs"] += 1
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
            self._land(None)

    def _land(self, record: Record | None) -> None:
        if self._flight and self._claim:
            self._flight = None
            self._store.flights.land(self._claim.identity, None if record is BUSY else record)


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
    transaction = attempts.transaction
    transaction.touch()
    outside = CURRENT.set(transaction)
    try:
        return await work(await transaction.link.lend())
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
