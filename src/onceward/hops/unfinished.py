"""Looking at unfinished operations, and resolving the parked ones."""

from datetime import datetime
from typing import Any, Literal, get_args

import msgspec

from onceward.core import codec
from onceward.core.errors import InvalidRequest, PreconditionFailed
from onceward.core.keys import check_key, check_name
from onceward.core.records import Answer, encode_result, moment
from onceward.core.settings import count
from onceward.core.store import Store
from onceward.hops.lease_rows import Lease, LeaseRows, Reason, journal_entry, provider_key, read_journal
from onceward.hops.leases import Leases

Verdict = Literal["done", "not-done", "resume", "close"]

_AFTER = "(l.scope, l.operation, l.idempotency_key) > (:after_scope, :after_operation, :after_key)"
_ORDER = "ORDER BY l.scope, l.operation, l.idempotency_key LIMIT :most"


class Unfinished(msgspec.Struct, frozen=True, kw_only=True):
    """An operation as it stood when it was listed. `call` may have been sent, under `provider_key`."""

    scope: str
    operation: str
    key: str
    kind: Literal["steps", "route"]
    state: Literal["running", "waiting", "parked"]
    reason: Reason | None
    payload: Any
    steps: dict[str, Any]
    call: str | None
    provider_key: str | None
    last_error: str | None
    completer_runs: int
    started_at: datetime | None
    version: str

    def __repr__(self) -> str:
        return f"<Unfinished {self.operation}, {self.state}>"


def _reason(lease: Lease) -> Reason | None:
    return lease.parked_reason or (lease.doubt if lease.due else None)


def _version(lease: Lease) -> str:
    return f"{provider_key(lease.nonce, '')[:8]}-{lease.revision}"


def _describe(lease: Lease) -> Unfinished:
    scope, operation, key = lease.claim.identity
    reason, call = _reason(lease), None if lease.payload is None else lease.open_call
    return Unfinished(
        scope=scope,
        operation=operation,
        key=key,
        kind="route" if lease.payload is None else "steps",
        state="parked" if reason else "running" if lease.holder and not lease.due else "waiting",
        reason=reason,
        payload=lease.payload and codec.decode(lease.payload),
        steps={name: codec.decode(result) for name, result in read_journal(lease.journal)},
        call=call,
        provider_key=call and provider_key(lease.nonce, call),
        last_error=lease.last_error,
        completer_runs=lease.completer_runs,
        started_at=moment(lease.started_at_ms),
        version=_version(lease),
    )


async def unfinished(
    store: Store, parked: bool, scope: Any, operation: Any, key: Any, after: Unfinished | None, limit: int
) -> list[Unfinished]:
    conditions = [store.dialect.queries("leases")["is_parked"] if parked else "1 = 1"]
    params: dict[str, Any] = {"most": min(count("limit", limit), 2**31 - 1)}
    for column, name, value in (
        ("scope", "scope", None if scope is None else check_name("scope", scope)),
        ("operation", "operation", None if operation is None else check_name("operation", operation)),
        ("idempotency_key", "key", None if key is None else check_key(key)),
    ):
        if value is not None:
            conditions.append(f"l.{column} = :{name}")
            params[name] = value
    if after is not None:
        conditions.append(_AFTER)
        params |= {"after_scope": after.scope, "after_operation": after.operation, "after_key": after.key}
    query = f"{' AND '.join(conditions)} {_ORDER}"
    found = await Leases(store, store.runner, reading=True).transact(lambda rows: rows.select(query, params))
    return [_describe(lease) for lease in found]


async def count_parked(store: Store) -> int:
    """Reads only the index entries of operations that are parked or overdue."""

    async def read(rows: LeaseRows) -> int:
        return int((await rows.link.fetch(f"{rows.sql['count_parked']} {rows.sql['is_parked']}", {}))[0][0])

    return await Leases(store, store.runner, reading=True).transact(read)


async def resolve(store: Store, seen: Unfinished, verdict: Verdict, value: Any) -> None:
    _check_verdict(seen, verdict, value)
    leases = Leases(store, store.runner, seen.scope)
    lease = await leases.transact(lambda rows: rows.read((seen.scope, seen.operation, seen.key)))
    if lease is None or _version(lease) != seen.version:
        raise _changed()
    if not _reason(lease):
        raise InvalidRequest("This operation is not parked: its worker or a completer may still finish it.")
    most = store.settings.max_result_bytes
    closing = verdict == "close" or (verdict == "done" and seen.kind == "route")
    results = ((lease.claim, encode_result(value, most)),) if closing else ()
    if verdict == "resume" and lease.doubt:
        raise InvalidRequest('Its call is not safe to repeat. Find out whether it was "done" or "not-done".')
    if verdict == "done" and seen.call:
        lease.journal += journal_entry(seen.call, encode_result(value, most)[1:])
    if verdict != "resume":
        lease.open_call = None
    lease.completer_runs = 0

    async def change(rows: LeaseRows) -> None:
        if not await (
            rows.remove(lease) if closing or seen.kind == "route" else rows.put_down(lease, 0, None)
        ):
            raise _changed()

    await leases.transact(change, results=results)
    store.counts["resolved"] += 1


def _check_verdict(seen: Unfinished, verdict: Verdict, value: Any) -> None:
    if verdict not in get_args(Verdict):
        raise InvalidRequest(f"The verdict must be one of {', '.join(get_args(Verdict))}; got {verdict!r}.")
    if verdict in ("not-done", "resume") and value is not None:
        raise InvalidRequest(f'"{verdict}" takes no value.')
    if seen.kind == "route":
        if verdict in ("done", "close") and not (isinstance(value, Answer) and 200 <= value.status <= 599):
            raise InvalidRequest("A route needs the Answer that retries will get, with its HTTP status.")
    elif verdict in ("done", "not-done") and seen.call is None:
        raise InvalidRequest('No call of this operation is in doubt. Use "resume" or "close".')
    elif verdict == "done" and isinstance(value, Answer):
        raise InvalidRequest('"done" takes what the call would have returned, not an HTTP answer.')


def _changed() -> PreconditionFailed:
    return PreconditionFailed("The operation has changed or finished since it was listed. Look at it again.")
