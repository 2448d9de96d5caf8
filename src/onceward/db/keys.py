"""Listing stored keys, and erasing their answers.

The records have no index but their primary key's and the one for expiry, because each would slow every
write. So a search walks the primary key a slice at a time, and no statement or snapshot lasts long.
"""

import time
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import datetime
from itertools import groupby
from typing import Any, Literal, TypedDict, get_args

import msgspec

from onceward.core.errors import InFlight, SetupError
from onceward.core.keys import check_key, check_name
from onceward.core.ports import Link, Rows
from onceward.core.records import decode_result, moment
from onceward.core.runner import run_sync
from onceward.core.settings import refuse_unknown
from onceward.core.store import Store
from onceward.db.own import bare_transaction, own_transaction
from onceward.db.upkeep import let_others_write

KeyState = Literal["in-flight", "parked", "completed", "erased", "expired"]
Progress = Callable[[int], object]

SLICE_ROWS = 10_000
_ERASE_ROWS = 1000
_COLUMNS = {"scope": "scope", "operation": "operation", "key": "idempotency_key", "state": "shown_state"}
_PRIMARY_KEY = ("scope", "operation", "key")
_ORDER = "scope, operation, idempotency_key"


class StoredKey(msgspec.Struct, frozen=True):
    """A key's record. An "expired" one no longer blocks a repeat, and awaits a purge."""

    scope: str
    operation: str
    key: str
    state: KeyState
    completed_at: datetime | None
    expires_at: datetime | None
    result_bytes: int | None
    value: Any = None  # only if asked for


class Search(TypedDict, total=False):
    scope: Any
    operation: str | None
    key: Any
    state: KeyState | None
    values: bool
    progress: Progress | None


class KeyScan:
    """One pass over the keys that match. A key that is there throughout is met exactly once."""

    def __init__(self, store: Store, search: Search, slice_rows: int | None = None) -> None:
        refuse_unknown(search, Search)
        self._store, self._sql, self._rows = store, store.dialect.queries("keys"), slice_rows or SLICE_ROWS
        self._values, self._progress = search.get("values"), search.get("progress")
        self._params = _checked(search)
        # What leads the primary key narrows the walk. The rest is tested on each slice.
        self._walked = next((name for name in _PRIMARY_KEY if name not in self._params), None)
        leading = _PRIMARY_KEY[: _PRIMARY_KEY.index(self._walked)] if self._walked else _PRIMARY_KEY
        self._within = [self._sql[f"within_{name}"] for name in leading]
        self._wanted = [f"{_COLUMNS[name]} = :{name}" for name in self._params if name not in leading]
        self._read, self._finished = 0, False

    async def next_slice(self) -> list[StoredKey] | None:
        if self._finished:
            return None
        rows, last = await bare_transaction(self._store, self._fetch, read_only=True)
        self._finished = last is None or self._walked is None
        if last is not None:
            self._params |= {f"last_{name}": value for name, value in zip(_PRIMARY_KEY, last, strict=False)}
            self._read += self._rows
            if self._progress:
                self._progress(self._read)
        return [
            StoredKey(scope, operation, key, state, moment(completed_at_ms), moment(expires_at_ms), size)
            for scope, operation, key, _, completed_at_ms, expires_at_ms, size, state in rows
        ]

    async def _fetch(self, link: Link) -> tuple[Rows, Any]:
        """The slice's matches, and its last row unless the table ends first. Both come from one snapshot."""
        if plan := self._sql.get("plan"):
            await link.fetch(plan, {})
        after = [self._sql[f"after_{self._walked}"]] if self._read else []
        source = f"FROM {self._sql['table']} {_where(self._within + after)} ORDER BY {_ORDER}"
        whole = f"{self._sql['slice']} {source} LIMIT {self._rows}"
        if not self._wanted:
            rows = await link.fetch(whole, self._params)
            return rows, rows[-1] if len(rows) == self._rows else None
        matches = f"SELECT * FROM ({whole}) AS slice {_where(self._wanted)} ORDER BY {_ORDER}"
        last = await link.fetch(f"SELECT {_ORDER} {source} LIMIT 1 OFFSET {self._rows - 1}", self._params)
        return await link.fetch(matches, self._params), last[0] if last else None

    async def _with_value(self, key: StoredKey) -> StoredKey:
        """One at a time, because each may be a megabyte."""
        params = {name: getattr(key, name) for name in _PRIMARY_KEY}
        rows = await bare_transaction(
            self._store, lambda link: link.fetch(self._sql["stored"], params), read_only=True
        )
        result = rows[0][1] if rows else None
        return msgspec.structs.replace(key, value=decode_result(bytes(result))) if result else key

    async def __aiter__(self) -> AsyncIterator[StoredKey]:
        while (keys := await self.next_slice()) is not None:
            for key in keys:
                yield await self._with_value(key) if self._values else key

    def __iter__(self) -> Iterator[StoredKey]:
        while (keys := run_sync(self.next_slice())) is not None:
            for key in keys:
                yield run_sync(self._with_value(key)) if self._values else key


def _checked(search: Search) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for name, given in (("scope", search.get("scope")), ("operation", search.get("operation"))):
        if given is not None:
            params[name] = check_name(name, given)
    if (key := search.get("key")) is not None:
        params["key"] = check_key(key)
    if (state := search.get("state")) is not None:
        if state not in get_args(KeyState):
            raise SetupError(f"state must be one of {', '.join(get_args(KeyState))}; got {state!r}.")
        params["state"] = state
    return params


def _where(conditions: list[str]) -> str:
    return f"WHERE {' AND '.join(conditions)}" if conditions else ""


async def erase(store: Store, scope: Any, operation: str, key: Any) -> bool:
    sql, key = store.dialect.queries("keys"), check_key(key)
    params = {"scope": check_name("scope", scope), "operation": check_name("operation", operation)}

    async def work(link: Link) -> bool:
        rows = await link.fetch(sql["stored"], {**params, "key": key})
        if rows and rows[0][0] in ("pending", "parked"):
            raise InFlight("This key's operation is unfinished, so it has no answer to erase yet.")
        return bool(await link.execute(sql["erase"], {**params, "first": key, "last": key}))

    return await own_transaction(store, work, scope=params["scope"])


async def erase_scope(store: Store, scope: Any, progress: Progress | None) -> int:
    scan, total = KeyScan(store, {"scope": check_name("scope", scope)}, _ERASE_ROWS), 0
    while (keys := await scan.next_slice()) is not None:
        started_s = time.monotonic()
        if stored := [key for key in keys if key.result_bytes is not None]:
            total += await _erase_span(store, stored)
            await let_others_write(store, started_s)
        if progress:
            progress(total)
    return total


async def _erase_span(store: Store, keys: list[StoredKey]) -> int:
    async def work(link: Link) -> int:
        erased = 0
        for operation, group in groupby(keys, lambda key: key.operation):
            names = [key.key for key in group]
            params = {"scope": keys[0].scope, "operation": operation, "first": names[0], "last": names[-1]}
            erased += await link.execute(store.dialect.queries("keys")["erase"], params)
        return erased

    return await own_transaction(store, work, scope=keys[0].scope)
