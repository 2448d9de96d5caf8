"""The outbox's rows, inside one open transaction.

pending ──> sent ──> purged        An event is `held` while an earlier one of its stream is unsent,
 │ ^ │ ^                           which keeps a blocked stream out of every relay's search.
 v │ v │                           Each event that leaves a stream frees the first one held there.
held  parked ──> discarded         No wake-up is lost, because holding locks the event ahead.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from onceward.core.ports import Dialect, Link, Params, Rows
from onceward.db.statements import chunks, repeated

# A row of up to this size is read as it is found. Larger ones are read while the relay has room for them.
_SMALL_BYTES = 8192
_ROW_OVERHEAD_BYTES = 1000


class Due(NamedTuple):
    seq: int
    id: str
    stream: str | None
    type: str
    body: bytes | None
    size: int
    attempts: int
    created_at_ms: int
    tried_for_ms: int | None
    safe_for_ms: int | None


class Table:
    def __init__(self, dialect: Dialect, link: Link) -> None:
        self._dialect, self._sql, self._link = dialect.name, dialect.queries("outbox"), link

    async def plan(self) -> None:
        if "plan" in self._sql:
            await self._link.fetch(self._sql["plan"], {})

    async def fetch(self, name: str, seqs: Collection[int] | None = None, **params: Any) -> Rows:
        if seqs is not None and not seqs:
            return ()
        return await self._link.fetch(*self._bind(name, seqs, params))

    async def change(self, name: str, seqs: Collection[int] | None = None, **params: Any) -> int:
        if seqs is not None and not seqs:
            return 0
        return await self._link.execute(*self._bind(name, seqs, params))

    def _bind(self, name: str, seqs: Collection[int] | None, params: dict[str, Any]) -> tuple[str, Params]:
        sql = self._sql[name]
        if seqs is None:
            return sql, params
        ordered = sorted(seqs)
        if self._dialect == "mysql":  # it has no arrays
            return sql.replace("@seqs", f"IN ({', '.join(f'{seq:d}' for seq in ordered)})"), params
        params["seqs"] = str(ordered) if self._dialect == "sqlite" else ordered
        return sql.replace("@seqs", self._sql["among"]), params

    async def describe(self, conditions: Sequence[str], params: Params) -> Rows:
        where = " AND ".join(conditions) or "1 = 1"
        return await self._link.fetch(
            f"{self._sql['describe']} WHERE {where} ORDER BY seq LIMIT :most", params
        )

    async def insert(self, rows: Sequence[Params]) -> None:
        insert, row = self._sql["insert"], self._sql["insert_row"]
        if self._dialect == "sqlite" or len(rows) == 1:
            await self._link.execute_many(f"{insert} {row}", rows)
        elif self._dialect == "postgres":
            await self.change(
                "insert_arrays", None, **{name: [each[name] for each in rows] for name in rows[0]}
            )
        else:
            for chunk in chunks(rows, lambda each: len(each["body"]), _ROW_OVERHEAD_BYTES):
                values, params = repeated(row, ", ", chunk)
                await self._link.execute(f"{insert} {values}", params)

    async def take(self, destination: str, most: int, room_bytes: int) -> tuple[list[Due], bool]:
        """Lock the due events that may be sent now. Also says whether another look may find more."""
        rows = await self.fetch("due", destination=destination, most=most, small_bytes=_SMALL_BYTES)
        found = [Due(*row) for row in rows]
        behind, held = await self._hold_those_behind([each.seq for each in found if each.stream is not None])
        taken = []
        for each in found:
            if each.seq not in behind and room_bytes > 0:
                taken.append(each)
                room_bytes -= each.size
        if large := [each.seq for each in taken if each.body is None]:
            bodies = {row[0]: row[1] for row in await self.fetch("bodies", large)}
            taken = [each._replace(body=bodies.get(each.seq, each.body)) for each in taken]
        return taken, bool(taken or held) and (len(found) == most or room_bytes <= 0)

    async def _hold_those_behind(self, seqs: list[int]) -> tuple[Collection[int], int]:
        ahead = {seq: head for seq, head in await self.fetch("heads", seqs) if head != seq}
        # A head that is locked elsewhere may be leaving now. Those behind it wait for the next look.
        heads = await self.fetch("lock_unsent", set(ahead.values()))
        staying = {seq for seq, expires_at_ms in heads if expires_at_ms is None}
        return ahead, await self.change("hold", [seq for seq, head in ahead.items() if head in staying])

    async def free_next(self, left: Collection[int]) -> None:
        """Call it after the events `left` were marked sent or discarded."""
        tried: set[int] = set()
        while firsts := {seq for (seq,) in await self.fetch("first_held", left) if seq is not None} - tried:
            if await self.change("unhold", firsts) == len(firsts):
                return
            tried |= firsts  # some left the stream meanwhile, so the turn passes to those behind them

    async def purge(self, most: int) -> int:
        return await self.change("delete", [seq for (seq,) in await self.fetch("expired", most=most)])
