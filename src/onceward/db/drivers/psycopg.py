"""PostgreSQL through psycopg 3, sync and async: the two differ only in whether a call must be awaited."""

from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from types import CoroutineType
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ConnStatus, TransactionStatus
from psycopg.rows import tuple_row

from onceward.core.errors import SetupError
from onceward.core.ports import BASE_SAVEPOINT, Dialect, Driver, Link, Mode, Params, Rows, Statement
from onceward.core.runner import BlockingContext
from onceward.core.transaction import Block, current
from onceward.db.drivers import psycopg_pipeline as pipeline
from onceward.db.drivers.errors import cannot_connect, malformed_url
from onceward.db.drivers.hosts import Hosts
from onceward.db.drivers.idle import Idle
from onceward.db.drivers.pooler import adapt_psycopg
from onceward.db.postgres import begin_statement, check_replicated, inline
from onceward.db.statements import pyformat

_CHECKOUT_TIMEOUT_S = 6  # in an outage a pool reports nothing, and by default waits for 30 s
_IDLE = int(TransactionStatus.IDLE)
_BAD = int(ConnStatus.BAD)
_URL_DEFAULTS = {
    "target_session_attrs": "read-write",
    "tcp_user_timeout": "8000",
    "keepalives_idle": "4",
    "keepalives_interval": "2",
}


async def _done(result: Any) -> Any:
    return await result if type(result) is CoroutineType else result


class PsycopgLink(Link):
    autocommits = True
    can_hold = psycopg.capabilities.has_pipeline()
    _with_commit: Statement | None = None

    def __init__(self, connection: Any, give_back: Callable[[Any], Awaitable[None] | None]) -> None:
        self.connection = connection
        self._give_back = give_back
        self._autocommit = connection._autocommit
        self._is_async = isinstance(connection, psycopg.AsyncConnection)
        # As inside `conn.transaction()`, psycopg now refuses the application's commit() and rollback().
        connection._num_transactions = 1
        # It would otherwise send a BEGIN of its own, in a round trip of its own.
        connection._autocommit = True

    @cached_property
    def _cursor(self) -> Any:
        kind: Any = psycopg.AsyncCursor if self._is_async else psycopg.Cursor
        return kind(self.connection, row_factory=tuple_row)

    async def _together(self, *statements: Statement) -> list[Any]:
        connection = self.connection
        if not pipeline.is_ready(connection):
            await self._adapt()
            pipeline.make_ready(connection, prepares=connection.prepare_threshold is not None)
        locking = connection.lock.acquire()
        if self._is_async:
            await locking
        try:
            return await pipeline.run(connection, statements)
        finally:
            connection.lock.release()

    async def _adapt(self) -> None:
        await adapt_psycopg(self.connection, lambda: self._cursor)

    def _begin_statement(self, mode: Mode) -> str:
        own = self.connection.isolation_level
        return begin_statement(mode.isolation or (own and own.name.replace("_", "-")))

    async def begin(self, mode: Mode) -> None:
        await self._adapt()
        await self.execute(self._begin_statement(mode))

    async def begin_and_claim(self, mode: Mode, sql: str, params: Params) -> Rows:
        await self._adapt()
        savepoint = f";SAVEPOINT {BASE_SAVEPOINT}" if mode.savepoint else ""
        await self.execute(f"{self._begin_statement(mode)};{inline(sql, params)}{savepoint}")
        self.has_base_savepoint = mode.savepoint
        self._cursor.nextset()
        rows: Rows = await _done(self._cursor.fetchall())
        return rows

    async def begin_and_hold(self, mode: Mode, sql: str, params: Params) -> bool:
        self._hold = sql, params
        _, held = await self._together((self._begin_statement(mode), {}), self._hold)
        self.restartable = not held.ntuples
        return self.restartable

    async def restart(self) -> bool:
        _, held = await self._together(("ROLLBACK AND CHAIN", {}), self._hold)
        return not held.ntuples

    async def hold(self, sql: str, params: Params) -> bool:
        if self.connection._pipeline:  # the application's own, whose results must stay in their order
            return await super().hold(sql, params)
        (held,) = await self._together((sql, params))
        return not held.ntuples

    async def execute_before_commit(self, sql: str, params: Params) -> None:
        if self.commit_is_next and self.can_hold:
            self._with_commit = sql, params
        else:
            await self.execute(sql, params)

    async def fetch(self, sql: str, params: Params | None = None) -> Rows:
        await self._adapt()
        await self.execute(sql, params)
        rows: Rows = await _done(self._cursor.fetchall())
        return rows

    async def execute(self, sql: str, params: Params | None = None) -> int:
        if params is None:
            await _done(self._cursor.execute(sql, prepare=False))
        else:
            await _done(self._cursor.execute(pyformat(sql), params))
        return max(int(self._cursor.rowcount), 0)

    async def execute_many(self, sql: str, params: Sequence[Params]) -> None:
        await _done(self._cursor.executemany(pyformat(sql), params))

    async def commit(self) -> None:
        sources: list[str | None] = []

        def listen(notice: Any) -> None:
            sources.append(notice.source_function)

        self.connection.add_notice_handler(listen)
        try:
            record, self._with_commit = self._with_commit, None
            await (self._together(record, ("COMMIT", {})) if record else self.execute("COMMIT"))
        finally:
            self.connection.remove_notice_handler(listen)
        if sources:
            check_replicated(sources)

    async def rollback(self) -> None:
        # Through a cursor, it would make psycopg drop every prepared statement.
        if self.in_transaction():
            await (self._together(("ROLLBACK", {})) if self.can_hold else self.execute("ROLLBACK"))

    async def release(self) -> None:
        self.connection._num_transactions = 0
        self.connection._autocommit = self._autocommit
        await _done(self._give_back(self.connection))

    async def discard(self) -> None:
        await _done(self.connection.close())
        await self.release()

    def in_transaction(self) -> bool:
        return bool(self.connection.pgconn.transaction_status != _IDLE)

    def broken(self) -> bool:
        return bool(self.connection.pgconn.status == _BAD)

    def fileno(self) -> int | None:
        return int(self.connection.pgconn.socket)


class PsycopgDriver(Driver):
    """A psycopg_pool pool. Inside protected work, its `connection()` joins the transaction."""

    def __init__(self, pool: Any, dialect: Dialect, *, asynchronous: bool) -> None:
        self.dialect = dialect
        self.source = self._pool = pool
        self.writers = pool.max_size
        kind = type(pool)

        def connection(*args: Any, **options: Any) -> Any:
            transaction = current(pool)
            if transaction is None:
                return kind.connection(pool, *args, **options)
            return Block(transaction) if asynchronous else BlockingContext(Block(transaction))

        def getconn(*args: Any, **options: Any) -> Any:
            if current(pool) is not None:
                raise SetupError(
                    "A connection from pool.getconn() would commit apart from the idempotency key. "
                    "Use pool.connection() or once.transaction()."
                )
            return kind.getconn(pool, *args, **options)

        pool.connection, pool.getconn = connection, getconn

    async def connect(self, *, read_only: bool = False) -> Link:
        pool = self._pool
        try:
            taking = type(pool).getconn(pool, min(pool.timeout, _CHECKOUT_TIMEOUT_S))
            return PsycopgLink(await _done(taking), pool.putconn)
        except psycopg.OperationalError as error:
            raise cannot_connect() from error


class PsycopgUrlDriver(Driver):
    """Connects on demand, so that it reports the real error and follows a failover at once."""

    def __init__(self, url: str, pool_size: int, dialect: Dialect, *, asynchronous: bool) -> None:
        self.dialect = dialect
        self.source = self
        self.writers = pool_size
        self._hosts = Hosts(url)
        defaults = {**_URL_DEFAULTS, "connect_timeout": self._hosts.timeout_s}
        try:
            self._options = {each: {**defaults, **conninfo_to_dict(each)} for each in self._hosts.hosts}
        except psycopg.ProgrammingError:
            raise malformed_url("postgresql") from None
        self._connect: Any = (psycopg.AsyncConnection if asynchronous else psycopg.Connection).connect
        self._idle: Idle[Any] = Idle()

    async def connect(self, *, read_only: bool = False) -> Link:
        try:
            connection = self._idle.take() or await self._hosts.connect(self._open, psycopg.OperationalError)
        except psycopg.OperationalError as error:
            raise cannot_connect() from error
        return PsycopgLink(connection, self._give_back)

    async def _open(self, url: str) -> Any:
        return await _done(self._connect(**self._options[url]))

    async def _give_back(self, connection: Any) -> None:
        if connection.closed:
            await self.close()  # the others have probably lost the same server
        else:
            self._idle.put(connection)

    async def close(self) -> None:
        while connection := self._idle.take():
            await _done(connection.close())
