"""Many keys in one transaction, with the answers that they would get one after another."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from onceward.core.attempts import Attempts
from onceward.core.errors import InvalidRequest, OncewardError, OutcomeUnknown, SetupError, Unavailable
from onceward.core.faults import Contended
from onceward.core.fingerprint import fingerprint_payload
from onceward.core.keys import check_key, check_name
from onceward.core.protocol import answer_from, call_inside
from onceward.core.records import Claim, Identity, Outcome, Record, decode_result, encode_result
from onceward.core.runner import Runner
from onceward.core.settings import Duration, milliseconds
from onceward.core.store import Store

MAX_BATCH_ITEMS = 1000
# One item's locked row must not hold up the others for long.
_BATCH_LOCK_TIMEOUT_MS = 500


class Item:
    """One piece of work in a batch. `context` is for the work alone: it is not part of the fingerprint."""

    __slots__ = ("_keyed", "context", "key", "operation", "payload", "retention", "scope")

    def __init__(
        self,
        *,
        scope: Any,
        operation: str,
        key: Any,
        payload: Any = None,
        context: Any = None,
        retention: Duration | None = None,
    ) -> None:
        self.scope, self.operation, self.key = scope, operation, key
        self.payload, self.context, self.retention = payload, context, retention
        self._keyed = True

    @classmethod
    def unkeyed(cls, *, scope: Any, payload: Any = None, context: Any = None) -> Item:
        """Work that shares the commit but leaves no record, and so runs each time that it is sent."""
        item = cls(scope=scope, operation="", key=None, payload=payload, context=context)
        item._keyed = False
        return item

    def __repr__(self) -> str:
        return f"<Item of {self.operation or 'no key'}>"


Result = Outcome[Any] | Exception
BatchWork = Callable[[Any, list[Item]], Any]
Entry = tuple[Item, Claim | None]


class MustSplit(Exception):
    """A refused item left its key to a later copy, which should have run in its own place."""


def claim_for(store: Store, item: Item) -> Claim | None:
    scope = check_name("scope", item.scope)
    if not item._keyed:
        return None
    retention = item.retention
    return Claim(
        scope,
        check_name("operation", item.operation),
        check_key(item.key),
        bytes(fingerprint_payload(item.payload)),
        store.settings.retention_ms if retention is None else milliseconds("retention", retention),
    )


async def run_batch(store: Store, runner: Runner, work: BatchWork, items: Sequence[Item]) -> list[Result]:
    if len(items) > MAX_BATCH_ITEMS:
        raise InvalidRequest(f"A batch holds at most {MAX_BATCH_ITEMS} items; got {len(items)}. Divide it.")
    entries: list[Entry] = []
    invalid: dict[int, Result] = {}
    for position, item in enumerate(items):
        try:
            entries.append((item, claim_for(store, item)))
        except OncewardError as error:
            invalid[position] = error
    results = iter(await _split_until_settled(store, runner, work, entries, len(entries) > 1))
    return [invalid[position] if position in invalid else next(results) for position in range(len(items))]


async def _split_until_settled(
    store: Store, runner: Runner, work: BatchWork, entries: list[Entry], hurried: bool
) -> list[Result]:
    if not entries:
        return []
    try:
        return await attempt_batch(store, runner, work, entries, hurried=hurried)
    except Exception as error:
        if len(entries) == 1 or fails_everyone(error):
            return [for_entry(error, claim) for _, claim in entries]
    middle = len(entries) // 2
    first = await _split_until_settled(store, runner, work, entries[:middle], hurried)
    return first + await _split_until_settled(store, runner, work, entries[middle:], hurried)


def fails_everyone(error: Exception) -> bool:
    return isinstance(error, Unavailable | OutcomeUnknown) and not isinstance(error, Contended)


def for_entry(error: Exception, claim: Claim | None) -> Exception:
    if isinstance(error, OutcomeUnknown):
        return OutcomeUnknown(str(error), claim.key if claim else None)
    return error


async def attempt_batch(
    store: Store, runner: Runner, work: BatchWork, entries: list[Entry], *, hurried: bool, line: str = ""
) -> list[Result]:
    """One commit for all the entries, or an error and no commit. It never waits for a key.

    It queues for a connection in `line`, or else as the first entry's scope.
    """
    mode = store.mode
    if hurried:
        mode = mode._replace(lock_timeout_ms=min(mode.lock_timeout_ms, _BATCH_LOCK_TIMEOUT_MS))
    attempts = Attempts(store, runner, line or check_name("scope", entries[0][0].scope), mode)
    batch = _Batch(store, entries)
    try:
        while not await batch.attempt(attempts, work):
            pass
        return await batch.results(attempts, hurried)
    finally:
        await attempts.close()


class _Batch:
    def __init__(self, store: Store, entries: list[Entry]) -> None:
        self._store, self._entries = store, entries
        self._first: dict[Identity, int] = {}  # of equal keys, only the first can run
        for position, (_, claim) in enumerate(entries):
            if claim:
                self._first.setdefault(claim.identity, position)
        self._claims = [claim for position in self._first.values() if (claim := entries[position][1])]
        self._records: dict[Identity, Record] = {}
        self._fresh: dict[int, Result] = {}

    async def attempt(self, attempts: Attempts, work: BatchWork) -> bool:
        found = await attempts.begin(self._claims)
        self._records = {
            claim.identity: each for claim, each in zip(self._claims, found, strict=True) if each
        }
        self._fresh = {}
        due = [
            position
            for position, (_, claim) in enumerate(self._entries)
            if claim is None
            or (self._first[claim.identity] == position and claim.identity not in self._records)
        ]
        if not due:
            await attempts.finish()
            return True
        try:
            items = [self._entries[position][0] for position in due]
            values = await call_inside(attempts, lambda conn: attempts.runner.call(work, conn, items))
            results = self._sort_out(due, values)
        except Exception as error:
            if await attempts.fail(error):
                return False
            if len(self._entries) > 1:
                raise
            self._fresh = {0: error}
            return True
        if all(isinstance(result, Exception) for result in self._fresh.values()):
            if attempts.transaction.fault:
                return not await attempts.fail(None)
            await attempts.finish()
            return True
        return await attempts.commit(results)

    def _sort_out(self, due: list[int], values: Any) -> list[tuple[Claim, bytes]]:
        values = one_each(values, len(due))
        results, refused = [], set()
        for position, value in zip(due, values, strict=True):
            claim = self._entries[position][1]
            if isinstance(value, Exception):
                self._fresh[position] = value
                if claim:
                    refused.add(claim.identity)
            elif claim is None:
                self._fresh[position] = Outcome(value, replayed=False)
            else:
                result = encode_result(value, self._store.settings.max_result_bytes)
                results.append((claim, result))
                self._records[claim.identity] = Record("completed", claim.fingerprint, result)
                self._fresh[position] = Outcome(decode_result(result), replayed=False)
        if refused and any(
            claim and claim.identity in refused and position not in self._fresh
            for position, (_, claim) in enumerate(self._entries)
        ):
            raise MustSplit
        return results

    async def results(self, attempts: Attempts, hurried: bool) -> list[Result]:
        await self._recheck_refusals(attempts)
        self._store.counts["runs"] += sum(isinstance(each, Outcome) for each in self._fresh.values())
        return [
            self._fresh[position] if position in self._fresh else self._replay(claim, hurried)
            for position, (_, claim) in enumerate(self._entries)
        ]

    async def _recheck_refusals(self, attempts: Attempts) -> None:
        """No failure is reported for a key that an older snapshot wrongly showed as free."""
        refused = {
            position: claim
            for position, result in self._fresh.items()
            if isinstance(result, Exception) and (claim := self._entries[position][1])
        }
        if not refused or attempts.outer is not None:
            return
        try:
            found = await attempts.look_up(list(refused.values()))
        except Unavailable as error:
            self._fresh.update(dict.fromkeys(refused, error))
            return
        for (position, claim), record in zip(refused.items(), found, strict=True):
            if record and record.state != "busy":
                self._records[claim.identity] = record
                del self._fresh[position]

    def _replay(self, claim: Claim | None, hurried: bool) -> Result:
        assert claim is not None
        record = self._records[claim.identity]
        # A hurried batch's caller goes on to wait for a busy key, and is counted by how that ends.
        counts = Counter[str]() if hurried and record.state == "busy" else self._store.counts
        try:
            result = answer_from(counts, claim, record)
        except OncewardError as error:
            return error
        return Outcome(decode_result(result), replayed=True)


def one_each(values: Any, expected: int) -> Sequence[Any]:
    if not isinstance(values, list | tuple) or len(values) != expected:
        raise SetupError(
            f"A batch's work must return a list with one result for each of its {expected} items."
        )
    return values
