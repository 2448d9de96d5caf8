"""Onceward's own statements on a connection from an engine's pool, below SQLAlchemy's events and logs."""

import re
import sqlite3
import time
from collections.abc import Awaitable, Callable
from typing import Any

from sqlalchemy.util import greenlet_spawn

from onceward.core.ports import Link, Mode, Params, Rows
from onceward.db.drivers.sqlite import SqliteLink
from onceward.db.drivers.sqlite_watchdog import Watchdog
from onceward.db.postgres import check_replicated_by_text, inline
from onceward.db.statements import numbered, pyformat
lazy from onceward.db.drivers.psycopg import PsycopgLink
lazy from onceward.db.drivers.sqlalchemy.asyncpg import EngineAsyncpgLink

_PYFORMAT = re.compile(r"%\((\w+)\)s")
_SQLITE_BUSY_WAIT_MS = 8  # SQLite's own wait backs off so far that a busy process always gets in first


class Checkout:
    """A connection from the pool, and the way to call it: async engines are sync code in a greenlet."""

    def __init__(self, pool: Any, pooled: Any) -> None:
        self.pool, self.pooled = pool, pooled
        self.dialect = pool._dialect
        self.dbapi, self.raw = pooled.dbapi_connection, pooled.driver_connection
        self.autocommits = self._autocommits()  # as the application set it up, before a link changes that
        self.restore: Callable[[], object] = tuple
        self.running = False
        self.active_at_s = self.due_back_s = 0.0
        self.wanted = False  # as its link was
        self.keep: Callable[[Checkout], bool] | None = None  # as a spare, if it may skip the pool

    def _autocommits(self) -> bool:
        dialect, raw = self.dialect, self.raw
        if dialect.name == "sqlite":
            raw = raw._conn if dialect.is_async else raw
            chosen = getattr(raw, "autocommit", None)
            return chosen if isinstance(chosen, bool) else raw.isolation_level is None
        if dialect.driver == "asyncpg":
            return bool(self.dbapi.isolation_level == "autocommit")
        return bool(raw.autocommit if dialect.name == "postgresql" else raw.get_autocommit())

    def watched[T](self, statement: Callable[[], T]) -> T:
        """Run one of the application's statements, where SQLite's watchdog can see it."""
        self.running = True
        try:
            return statement()
        finally:
            self.running, self.active_at_s = False, time.monotonic()

    async def call[T](self, function: Callable[..., T], *args: Any) -> T:
        return await greenlet_spawn(function, *args) if self.dialect.is_async else function(*args)

    async def release(self) -> None:
        self.restore()
        if not (self.wanted and self.keep and self.keep(self)):
            await self.check_in()

    async def check_in(self) -> None:
        await self.call(self.close)

    def close(self) -> None:
        self.pooled._close_special(True)  # True: it needs no ROLLBACK

    async def discard(self, *, broken: bool) -> None:
        if broken:  # the others have probably lost the same server
            self.pool._invalidate(self.pooled, _checkin=False)
        if self.pooled.is_valid:
            await self.call(self.pooled.invalidate)


def psycopg_link(checkout: Checkout) -> Link:
    def give_back(raw: Any) -> Awaitable[None]:
        return checkout.discard(broken=raw.broken) if raw.closed else checkout.release()

    return PsycopgLink(checkout.raw, give_back)


def asyncpg_link(checkout: Checkout) -> Link:
    """A function, so that naming it imports no driver."""
    return EngineAsyncpgLink(checkout)


def bound(dialect: Any, sql: str, params: Params) -> tuple[str, Any]:
    """A statement and its parameters as the dialect's driver takes them."""
    if dialect.name == "sqlite":
        return sql, params
    if dialect.driver == "asyncpg":
        text, names = numbered(sql)
        return text, [params[name] for name in names]
    if dialect.driver != "aiomysql":
        return pyformat(sql), params
    # aiomysql 0.3 cannot send bytes with PyMySQL 1.2.
    hexed = {name: value.hex() for name, value in params.items() if isinstance(value, bytes)}
    text = _PYFORMAT.sub(lambda each: f"UNHEX({each[0]})" if each[1] in hexed else each[0], pyformat(sql))
    return text, {**params, **hexed}


class CursorLink(Link):
    """For drivers that begin by themselves."""

    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout
        self._begun = False

    def _run(self, sql: str, params: Params | None, fetch: bool) -> Any:
        cursor = self._checkout.dbapi.cursor()
        cursor.execute(*(bound(self._checkout.dialect, sql, params) if params else (sql,)))
        result = cursor.fetchall() if fetch else max(cursor.rowcount, 0)
        cursor.close()
        return result

    async def fetch(self, sql: str, params: Params | None = None) -> Rows:
        rows: Rows = await self._checkout.call(self._run, sql, params, True)
        return rows

    async def execute(self, sql: str, params: Params | None = None) -> int:
        changed: int = await self._checkout.call(self._run, sql, params, False)
        return changed

    async def commit(self) -> None:
        await self._checkout.call(self._checkout.dbapi.commit)
        self._begun = False

    async def rollback(self) -> None:
        if self._begun:
            await self._checkout.call(self._checkout.dbapi.rollback)
            self._begun = False

    async def release(self) -> None:
        await self._checkout.release()

    async def discard(self) -> None:
        """The pool closes it."""

    def in_transaction(self) -> bool:
        return self._begun


def _level(isolation: str) -> str:
    return f"SET TRANSACTION ISOLATION LEVEL {isolation.replace('-', ' ').upper()}"


class MySqlLink(CursorLink):
    async def begin(self, mode: Mode) -> None:
        self._begun = True
        if mode.isolation:
            await self.execute(_level(mode.isolation))
        if self._checkout.raw.get_autocommit():
            await self.execute("START TRANSACTION")

    def broken(self) -> bool:
        raw = self._checkout.raw
        return bool(raw.closed if self._checkout.dialect.is_async else not raw.open)

    def fileno(self) -> int | None:
        raw = self._checkout.raw
        if self._checkout.dialect.is_async:
            return int(raw._writer.get_extra_info("socket").fileno())
        return int(raw._sock.fileno())


class Psycopg2Link(CursorLink):
    def __init__(self, checkout: Checkout) -> None:
        super().__init__(checkout)
        if checkout.raw.autocommit:
            checkout.raw.autocommit = False
            checkout.restore = lambda: setattr(checkout.raw, "autocommit", True)

    async def begin(self, mode: Mode) -> None:
        self._begun = True
        if mode.isolation:
            await self.execute(_level(mode.isolation))

    async def begin_and_claim(self, mode: Mode, sql: str, params: Params) -> Rows:
        self._begun = True
        return await self.fetch(
            (f"{_level(mode.isolation)};" if mode.isolation else "") + inline(sql, params)
        )

    async def commit(self) -> None:
        raw = self._checkout.raw
        theirs, raw.notices = raw.notices, []
        try:
            await super().commit()
        finally:
            notices, raw.notices = raw.notices, theirs
        check_replicated_by_text(notices)

    def broken(self) -> bool:
        return bool(self._checkout.raw.closed)

    def fileno(self) -> int | None:
        return int(self._checkout.raw.fileno())


class _Sqlite:
    """The application's connection, with what `SqliteLink` expects of one that Onceward opened."""

    def __init__(self, raw: sqlite3.Connection, checkout: Checkout) -> None:
        self._raw, self._checkout = raw, checkout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    @property
    def progress(self) -> float:
        return time.monotonic() if self._checkout.running else self._checkout.active_at_s

    def control(self, statement: str) -> None:
        raw = self._raw
        if not statement.startswith("BEGIN"):
            raw.execute(statement)
            return
        ((patience_ms,),) = raw.execute("PRAGMA busy_timeout")
        raw.execute(f"PRAGMA busy_timeout = {_SQLITE_BUSY_WAIT_MS}")
        try:
            raw.execute(statement)
        finally:
            raw.execute(f"PRAGMA busy_timeout = {patience_ms}")


class EngineSqliteLink(SqliteLink):
    def __init__(self, checkout: Checkout, watchdog: Watchdog) -> None:
        self._checkout = checkout
        raw = checkout.raw._conn if checkout.dialect.is_async else checkout.raw
        super().__init__(_Sqlite(raw, checkout), None, watchdog)  # type: ignore[arg-type]
        if getattr(raw, "autocommit", None) is False:  # it would always be in a deferred transaction
            raw.autocommit = True
            checkout.restore = lambda: setattr(raw, "autocommit", False)

    async def _call[T](self, function: Callable[..., T], *args: Any) -> T:
        if not self._checkout.dialect.is_async:
            return function(*args)
        result: T = await self._checkout.raw._execute(function, *args)
        return result

    async def release(self) -> None:
        await self._checkout.release()

    async def _close(self) -> None:
        """The pool closes it."""
