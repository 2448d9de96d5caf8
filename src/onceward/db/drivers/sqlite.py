"""SQLite through the standard library, and through aiosqlite, which runs the same connection in a thread."""

import asyncio
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import aiosqlite

from onceward.core.errors import Unavailable
from onceward.core.ports import Driver, Link, Mode, Params, Rows
from onceward.db.drivers.idle import Idle
from onceward.db.drivers.sqlite_watchdog import Watchdog
from onceward.db.sqlite import Sqlite

# SQLite's own wait backs off to 100 ms, in which a busy process would always take the lock first.
_BUSY_WAIT_S = 0.008
_OPEN_TIMEOUT_MS = 30_000
_PROGRESS_INSTRUCTIONS = 1_000_000


class _Connection(sqlite3.Connection):
    """Only Onceward may begin or end a transaction on it."""

    permitted = False
    progress = 0

    def control(self, statement: str) -> None:
        self.permitted = True
        try:
            # The comment keeps this out of the application's reach in the cache of authorised statements.
            self.execute(f"{statement} /* onceward */")
        finally:
            self.permitted = False

    def note_progress(self) -> None:
        self.progress += 1

    def authorize(self, action: int, *_: object) -> int:
        denied = action == sqlite3.SQLITE_TRANSACTION and not self.permitted
        return sqlite3.SQLITE_DENY if denied else sqlite3.SQLITE_OK


def _while_busy(step: Callable[[], object], timeout_ms: int) -> None:
    deadline_s = time.monotonic() + timeout_ms / 1000
    while True:
        try:
            step()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() >= deadline_s:
                raise
            time.sleep(0.001)


def _open(path: str, read_only: bool, as_found: bool) -> _Connection:
    try:
        wait_s = _OPEN_TIMEOUT_MS / 1000 if read_only or as_found else _BUSY_WAIT_S
        # SQLite may roll back by itself, as for RAISE(ROLLBACK). The module then sends BEGIN before the
        # next write, which `authorize` refuses. With isolation_level=None that write would commit alone.
        raw = sqlite3.connect(
            path, timeout=wait_s, isolation_level="DEFERRED", check_same_thread=False, factory=_Connection
        )
    except sqlite3.Error as error:
        raise Unavailable(f"Cannot open the SQLite database: {error}.") from error
    try:
        if not as_found:
            _while_busy(lambda: raw.execute("PRAGMA journal_mode = WAL").fetchall(), _OPEN_TIMEOUT_MS)
        _while_busy(lambda: raw.execute("PRAGMA synchronous = FULL"), _OPEN_TIMEOUT_MS)
        raw.execute("PRAGMA foreign_keys = ON")
        raw.execute(f"PRAGMA query_only = {read_only:d}")
    except sqlite3.Error as error:
        raw.close()
        raise Unavailable(f"Cannot open the SQLite database: {error}.") from error
    raw.set_authorizer(raw.authorize)
    raw.set_progress_handler(raw.note_progress, _PROGRESS_INSTRUCTIONS)
    return raw


class SqliteLink(Link):
    """Stays with its connection, in the driver's idle list between uses."""

    def __init__(self, raw: _Connection, idle: Idle[SqliteLink], watchdog: Watchdog) -> None:
        self.connection: Any = raw
        self._raw, self._idle, self._watchdog = raw, idle, watchdog
        self._evicted = False
        self._watched: object | None = None  # stands for the open transaction
        self._lock = threading.Lock()

    async def _call[T](self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    async def begin(self, mode: Mode) -> None:
        self.savepoints = 0
        # A deferred transaction that later writes can fail at once, however long the timeout.
        begin = "BEGIN" if mode.read_only else "BEGIN IMMEDIATE"
        wanted = True

        def try_to_begin() -> None:
            if wanted:
                self._raw.control(begin)

        try:
            await self._call(_while_busy, try_to_begin, mode.lock_timeout_ms)
        finally:
            wanted = False  # or a cancelled caller's rollback would queue behind the rest of the wait
        if mode.claim_timeout_ms and not mode.read_only:
            self._watched = object()
            self._watchdog.watch(self, mode.claim_timeout_ms / 1000)

    def activity(self) -> object:
        with self._lock:
            return self._watched and (self._watched, self._raw.total_changes, self._raw.progress)

    def evict(self, activity: object) -> None:
        if self.activity() != activity:
            return
        with self._lock, suppress(sqlite3.Error):
            if self._watched:
                self._evicted, self._watched = True, None
                self._raw.execute("PRAGMA query_only = ON")  # or its next write would commit by itself
                self._raw.control("ROLLBACK")
                if self.on_lost:
                    self.on_lost()

    def _unwatch(self) -> None:
        with self._lock:
            self._watched = None
            if self._watchdog.holder is self:
                self._watchdog.holder = None

    def _end(self, statement: str) -> None:
        self._unwatch()
        if self._evicted:
            raise Unavailable("The work was silent for longer than claim_timeout. Retry under the same key.")
        if statement == "COMMIT" or self._raw.in_transaction:
            self._raw.control(statement)

    def broken(self) -> bool:
        return self._evicted

    async def fetch(self, sql: str, params: Params | None = None) -> Rows:
        def fetch_tuples() -> Rows:
            cursor = self._raw.cursor()
            cursor.row_factory = None
            return cursor.execute(sql, params or ()).fetchall()

        return await self._call(fetch_tuples)

    async def execute(self, sql: str, params: Params | None = None) -> int:
        return await self._call(lambda: self._raw.execute(sql, params or ()).rowcount)

    async def execute_many(self, sql: str, params: Sequence[Params]) -> None:
        await self._call(lambda: self._raw.executemany(sql, params).rowcount)

    async def commit(self) -> None:
        await self._call(self._end, "COMMIT")

    async def rollback(self) -> None:
        await self._call(self._end, "ROLLBACK")

    async def release(self) -> None:
        self._raw.row_factory = None
        self._idle.put(self)

    async def discard(self) -> None:
        self._raw.interrupt()
        await self._call(self._unwatch)
        await self._close()

    async def _close(self) -> None:
        self._raw.close()

    def in_transaction(self) -> bool:
        return self._raw.in_transaction

    def changes(self) -> int:
        return self._raw.total_changes


class _AiosqliteLink(SqliteLink):
    async def _call[T](self, function: Callable[..., T], *args: Any) -> T:
        result: T = await self.connection._execute(function, *args)
        return result

    async def _close(self) -> None:
        await self.connection.close()


class SqliteDriver(Driver):
    writers = 1

    def __init__(self, path: str, readers: int, *, asynchronous: bool, as_found: bool = False) -> None:
        """`as_found` leaves the file in the journal mode that its application chose."""
        self._as_found = as_found
        self.dialect = Sqlite()
        self.source = self
        self.readers = readers
        self._path, self._asynchronous = os.path.abspath(path), asynchronous
        self._watchdog = Watchdog()
        self._idle: dict[bool, Idle[SqliteLink]] = {False: Idle(), True: Idle()}

    async def connect(self, *, read_only: bool = False) -> Link:
        idle = self._idle[read_only]
        if link := idle.take():
            return link
        if not self._asynchronous:
            return SqliteLink(_open(self._path, read_only, self._as_found), idle, self._watchdog)
        raw = await asyncio.to_thread(_open, self._path, read_only, self._as_found)
        connection = aiosqlite.Connection(lambda: raw, iter_chunk_size=64)
        connection._thread.daemon = True  # a program that never calls close() must still be able to exit
        link = _AiosqliteLink(raw, idle, self._watchdog)
        link.connection = await connection
        return link

    async def close(self) -> None:
        for idle in self._idle.values():
            while link := idle.take():
                await link._close()  # not `discard`, whose interrupt would stop the last checkpoint
