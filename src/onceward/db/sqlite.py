"""SQLite. It has one writer at a time, so the write lock holds every key."""

import sqlite3
from collections.abc import Mapping, Sequence
from typing import ClassVar

import msgspec
from msgspec.structs import asdict

from onceward.core.ports import Fault, Link, Mode
from onceward.core.records import Claim, Record
from onceward.db.statements import SqlDialect, record_params

_FAULTS = {
    sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY: Fault.DUPLICATE,
    sqlite3.SQLITE_BUSY_SNAPSHOT: Fault.CONFLICT,
    sqlite3.SQLITE_BUSY: Fault.CONTENDED,
    sqlite3.SQLITE_LOCKED: Fault.CONTENDED,
    sqlite3.SQLITE_AUTH: Fault.FORBIDDEN,
    sqlite3.SQLITE_IOERR: Fault.LOST,
    sqlite3.SQLITE_FULL: Fault.LOST,
    sqlite3.SQLITE_CANTOPEN: Fault.LOST,
}


class Sqlite(SqlDialect):
    name = "sqlite"
    folders: ClassVar[tuple[str, ...]] = ("common", "sqlite")
    macros: ClassVar[Mapping[str, str]] = {
        "now_ms": "CAST((julianday('now') - 2440587.5) * 86400000 + 0.5 AS INTEGER)",
        "for_update": "",
        "skip_locked": "",
    }

    def __init__(self) -> None:
        self._sql = self.queries("records")

    def classify(self, error: BaseException) -> Fault | None:
        code = getattr(error, "sqlite_errorcode", None)
        if code is None:
            return None
        if str(error).startswith("no such table"):
            return Fault.NO_SCHEMA
        return _FAULTS.get(code) or _FAULTS.get(code & 0xFF, Fault.REJECTED)

    async def claim(self, link: Link, mode: Mode | None, claims: Sequence[Claim]) -> list[Record | None]:
        if mode is not None:
            await link.begin(mode)
        found: list[Record | None] = [None] * len(claims)
        if not claims:
            return found
        wanted = {"identities": msgspec.json.encode([claim.identity for claim in claims]).decode()}
        for position, *record, expired in await link.fetch(self._sql["look_up"], wanted):
            if not expired:
                found[position] = Record(*record)
            elif not (mode and mode.read_only):
                await link.execute(self._sql["delete_expired"], asdict(claims[position]))
        return found

    async def record(self, link: Link, results: Sequence[tuple[Claim, bytes]]) -> bool:
        if results:
            await link.execute_many(self._sql["record"], [record_params(*each) for each in results])
        return True

    async def purge(self, link: Link, most: int) -> int:
        return await link.execute(self._sql["purge"], {"most": most})

    async def prepare_migration(self, link: Link) -> bool:
        return bool((await link.fetch(self.queries("migrations")["exists"], {}))[0][0])
