"""PostgreSQL through an asyncpg pool."""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Sequence
from functools import partial
from typing import Any
from urllib.parse import parse_qs, urlsplit

import asyncpg

from onceward.core.errors import SetupError
from onceward.core.ports import Dialect, Driver, Link, Mode, Params, Rows, Statement
from onceward.core.transaction import Block, Transaction, current
from onceward.core.transient import Transient
from onceward.db.drivers.asyncpg_pipeline import COMMIT, PIPELINES, Pipeline, usable
from onceward.db.drivers.asyncpg_spares import Spares
from onceward.db.drivers.errors import cannot_connect, malformed_url
from onceward.db.drivers.hosts import AsyncpgConnector, Hosts
from onceward.db.drivers.pooler import adapt_asyncpg
from onceward.db.postgres import begin_statement, check_replicated, inline
from onceward.db.statements import numbered

_CLOSE_TIMEOUT_S = 4
_CONNECT_ERRORS = (OSError, asyncpg.PostgresError, asyncpg.exceptions.InternalClientError)
_NO_ROWS = "SELECT 0"


class _Begun:
    """Tells asyncpg that a transaction is open, so that `conn.transaction()` makes a savepoint."""

    _isolation = None
    _managed = True


class AsyncpgLink(Link):
    revocable = autocommits = can_hold = True
    _with_commit: Statement | None = None

    def __init__(self, pool: Any, proxy: Any) -> None:
        self.connection = proxy
        self._pool, self._raw = pool, proxy._con
        self._pipeline: Pipeline = PIPELINES.get(self._raw)  # type: ignore[assignment]  # None until `_meet`

    async def _meet(self) -> None:
        """On a connection's first use."""
        await adapt_asyncpg(self._raw)
        self._pipeline = PIPELINES[self._raw] = Pipeline(self._raw)

    async def begin(self, mode: Mode) -> None:
        if not self._pipeline:
            await self._meet()
        self._raw._top_xact = _Begun
        await self._raw.execute(begin_statement(mode.isolation))

    async def begin_and_claim(self, mode: Mode, sql: str, params: Params) -> Rows:
        if not self._pipeline:
            await self._meet()
        if not usable(self._raw):
            return await super().begin_and_claim(mode, sql, params)
        return await self._begin_with(begin_statement(mode.isolation), sql, params)

    def _begin_with(self, begin: str, sql: str, params: Params) -> Awaitable[Rows]:
        self._raw._top_xact = _Begun
        text, names = numbered(sql)
        return self._pipeline.send(self._raw, begin, {}, text, [*map(params.__getitem__, names)])

    async def begin_and_hold(self, mode: Mode, sql: str, params: Params) -> bool:
        if not self._pipeline:
            await self._meet()
        self._hold = sql, params
        if usable(self._raw):
            self.restartable = not await self._begin_with(begin_statement(mode.isolation), sql, params)
        else:
            self._raw._top_xact = _Begun
            self.restartable = await self._hold_in_text(begin_statement(mode.isolation))
        return self.restartable

    async def restart(self) -> bool:
        return await self._hold_in_text("ROLLBACK AND CHAIN")

    async def _hold_in_text(self, begin: str) -> bool:
        return bool(await self._raw.execute(f"{begin};{inline(*self._hold)}") == _NO_ROWS)

    async def execute_before_commit(self, sql: str, params: Params) -> None:
        if self.commit_is_next and usable(self._raw):
            self._with_commit = sql, params
        else:
            await self.execute(sql, params)

    async def fetch(self, sql: str, params: Params | None = None) -> Rows:
        if not self._pipeline:
            await self._meet()
        rows: Rows = await self._raw.fetch(*_positional(sql, params))
        return rows

    async def execute(self, sql: str, params: Params | None = None) -> int:
        status = await self._raw.execute(*_positional(sql, params))
        count = status.rpartition(" ")[2]
        return int(count) if count.isdigit() else 0

    async def execute_many(self, sql: str, params: Sequence[Params]) -> None:
        text, names = numbered(sql)
        await self._raw.executemany(text, [[each[name] for name in names] for each in params])

    async def commit(self) -> None:
        raw, pipeline, record = self._raw, self._pipeline, self._with_commit
        self._with_commit = None
        pipeline.notice_sources.clear()
        raw._log_listeners.add(pipeline.listener)  # add_log_listener() spends longer inspecting its argument
        try:
            await (pipeline.send(raw, *record, "", (), COMMIT) if record else raw.execute("COMMIT"))
        finally:
            raw._log_listeners.discard(pipeline.listener)
        if pipeline.notice_sources:
            check_replicated(pipeline.notice_sources)

    async def rollback(self) -> None:
        if self._raw.is_in_transaction() or self._raw._protocol._is_cancelling():
            await self._raw.execute("ROLLBACK")

    async def release(self) -> None:
        raw, proxy = self._raw, self.connection
        raw._top_xact = None
        if proxy._con is not None:
            # pool.release() without its shielding task. If cancelled, either closes the connection.
            raw._on_release()
            if self.wanted and not raw._protocol._is_cancelling():
                await self._pool.spares.keep(proxy)
            else:
                await proxy._holder.release(None)

    async def discard(self) -> None:
        self._raw.terminate()
        if self.cut:  # the idle ones lead to the same server
            await self._pool.expire_connections()

    def fileno(self) -> int | None:
        return None if self.broken() else int(self._raw._transport.get_extra_info("socket").fileno())

    def in_transaction(self) -> bool:
        return bool(self._raw._protocol.is_in_transaction())

    def broken(self) -> bool:
        return bool(self._raw.is_closed())


def _positional(sql: str, params: Params | None) -> tuple[Any, ...]:
    if params is None:
        return (sql,)
    text, names = numbered(sql)
    return text, *map(params.__getitem__, names)


def _query(name: str) -> Callable[..., Any]:
    """Quicker than `__getattr__`, which follows a failed search, and then the pool's proxy."""

    def method(self: _JoinedConnection, /, *args: Any, **options: Any) -> Any:
        self._transaction.touch()
        proxy = self._transaction.link.connection
        return getattr(proxy._con or proxy, name)(*args, **options)

    method.__name__ = method.__qualname__ = name
    return method


class _JoinedConnection(Transient, weakref=True):
    """What a handler gets from the protected pool: the request's connection, with blocks as transactions."""

    _transaction: Transaction

    execute, executemany = _query("execute"), _query("executemany")
    fetch, fetchrow, fetchval = _query("fetch"), _query("fetchrow"), _query("fetchval")

    def __getattr__(self, name: str) -> Any:
        self._transaction.touch()
        return getattr(self._transaction.link.connection, name)

    def transaction(self, *, isolation: str | None = None, **_: bool) -> _JoinedTransaction:
        if isolation not in (None, "read_committed", "read_uncommitted") and (
            isolation.replace("_", "-") != self._transaction.store.settings.isolation
        ):
            raise SetupError(
                f"The handler asked for {isolation} isolation inside a protected request. "
                "Give the same level to AsyncOnceward as isolation=."
            )
        return _JoinedTransaction(self._transaction)

    async def __aenter__(self) -> _JoinedConnection:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._transaction.note(error)

    def __await__(self) -> Generator[Any, None, _JoinedConnection]:
        return self.__aenter__().__await__()


class _JoinedTransaction(Block):
    async def start(self) -> None:
        await self.__aenter__()

    async def commit(self) -> None:
        await self.__aexit__(None, None, None)

    async def rollback(self) -> None:
        await self.__aexit__(None, Exception(), None)


def _joining(pool: Any) -> type:
    """A subclass, because a pool has no attributes of its own to replace. Its queries all use `acquire`."""
    pool_class: Any = type(pool)

    class JoiningPool(pool_class):  # type: ignore[misc]
        __slots__ = ()
        acquire_apart = pool_class.acquire
        # Not if the application prepares a connection for each user.
        spares = Spares(allowed=pool._setup is None and acquire_apart is asyncpg.Pool.acquire)

        def acquire(self, **options: Any) -> Any:
            transaction = current(self)
            return self.acquire_apart(**options) if transaction is None else _JoinedConnection(transaction)

        def _acquire(self, timeout: float | None) -> Any:
            """Called when what `acquire` gave is awaited."""
            self.spares.give_way()
            return super()._acquire(timeout)

        async def release(self, connection: Any, **options: Any) -> None:
            if not isinstance(connection, _JoinedConnection):
                await super().release(connection, **options)

    return JoiningPool


class AsyncpgDriver(Driver):
    def __init__(self, pool: Any, dialect: Dialect) -> None:
        if not hasattr(pool, "acquire_apart"):
            pool.__class__ = _joining(pool)
        if pool._connect is asyncpg.connect:
            pool._connect = AsyncpgConnector()
        self.dialect = dialect
        self.source = self._pool = pool
        self.writers = pool.get_max_size()

    async def connect(self, *, read_only: bool = False) -> Link:
        pool = self._pool
        try:
            return AsyncpgLink(pool, pool.spares.take() or await pool.acquire_apart())
        except _CONNECT_ERRORS as error:
            raise cannot_connect() from error

    def give_back_spares(self) -> None:
        self._pool.spares.give_back()


class AsyncpgUrlDriver(Driver):
    """Makes its pool on first use, when there is an event loop."""

    def __init__(self, url: str, pool_size: int, dialect: Dialect) -> None:
        self.dialect = dialect
        self.source = self
        self.writers = pool_size
        self._url, self._hosts = url, Hosts(url)
        self._opened: AsyncpgDriver | None = None

    async def connect(self, *, read_only: bool = False) -> Link:
        if self._opened is None:
            options: dict[str, Any] = {"connect": self._to_primary, "reset": _no_reset}
            if "target_session_attrs" not in parse_qs(urlsplit(self._url).query):
                options["target_session_attrs"] = "read-write"
            pool = await asyncpg.create_pool(self._url, min_size=0, max_size=self.writers, **options)
            self._opened = self._opened or AsyncpgDriver(pool, self.dialect)
        try:
            return await self._opened.connect()
        except ValueError as error:
            raise malformed_url("postgresql") from error

    async def _to_primary(self, _: str, **options: Any) -> Any:
        to_one = partial(asyncpg.connect, timeout=self._hosts.timeout_s, **options)
        return await self._hosts.connect(to_one, *_CONNECT_ERRORS)

    def give_back_spares(self) -> None:
        if self._opened:
            self._opened.give_back_spares()

    async def close(self) -> None:
        self.give_back_spares()
        opened, self._opened = self._opened, None
        if opened is not None:
            pool: Any = opened.source
            try:
                await asyncio.wait_for(pool.close(), _CLOSE_TIMEOUT_S)
            except TimeoutError:
                pool.terminate()


async def _no_reset(connection: object) -> None:
    """Nothing here sets session state, so asyncpg's clean-up would be a wasted round trip."""
