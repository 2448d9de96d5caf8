"""A SQLAlchemy engine. Inside protected work, its pool hands out leases on the one real connection."""

from typing import Any

from sqlalchemy import Engine, create_engine, event, exc, make_url, pool
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from sqlalchemy.util import greenlet_spawn

from onceward.core.errors import SetupError
from onceward.core.ports import Driver, Link
from onceward.core.settings import Settings
from onceward.core.transaction import CURRENT, current
from onceward.db.dialects import dialect_named
from onceward.db.drivers.errors import cannot_connect, malformed_url
from onceward.db.drivers.hosts import AsyncpgConnector
from onceward.db.drivers.pooler import adapt_asyncpg
from onceward.db.drivers.sqlalchemy import guards, links
from onceward.db.drivers.sqlalchemy.lease import Lease
from onceward.db.drivers.sqlalchemy.roaming import Roaming
from onceward.db.drivers.sqlalchemy.spares import Spares
from onceward.db.drivers.sqlalchemy.transaction import EngineLink
from onceward.db.drivers.sqlite_watchdog import Watchdog

_LINKS: dict[str, Any] = {
    "psycopg": links.psycopg_link,
    "asyncpg": links.asyncpg_link,
    "psycopg2": links.Psycopg2Link,
    "pymysql": links.MySqlLink,
    "aiomysql": links.MySqlLink,
    "pysqlite": links.EngineSqliteLink,
    "aiosqlite": links.EngineSqliteLink,
}
_LEVELS = ["read-uncommitted", "read-committed", "repeatable-read", "serializable"]


def _joining(pool_class: Any, places: int) -> type:
    """A subclass, because `engine.dispose()` makes a new pool of the same class."""

    class Joining(pool_class):  # type: ignore[misc]
        connect_apart = pool_class.connect
        spares = Spares(places)

        def connect(self) -> Any:
            transaction = CURRENT.get() and current(self._dialect)
            if transaction is None:
                self.spares.give_way()
                return self.connect_apart()
            assert isinstance(transaction.link, EngineLink)
            lease = transaction.link.lease()
            lease.autocommit = lease.checkout.autocommits
            roaming = Roaming(self, lease)
            if self.dispatch.checkout:
                # They may choose a tenant, whom the real checkout was too early to know.
                record = lease.checkout.pooled._connection_record
                self.dispatch.checkin(lease, record)
                self.dispatch.checkout(lease, record, roaming)
            return roaming

        def dispose(self) -> None:
            while self.spares.give_way():
                pass
            super().dispose()

    Joining.__name__ = Joining.__qualname__ = pool_class.__name__
    Joining.__module__ = pool_class.__module__  # which names its logger
    return Joining


def _level(name: str | None) -> str | None:
    level = (name or "").lower().replace(" ", "-").replace("_", "-")
    return level if level in _LEVELS else None


def _guard_isolation(dialect: Any) -> None:
    """A lease cannot change the level of a transaction that has begun."""
    set_isolation_level = dialect.set_isolation_level

    def guarded(connection: Any, name: str) -> None:
        if not isinstance(connection, Lease):
            set_isolation_level(connection, name)
            return
        sharing = connection.sharing
        connection.autocommit = name == "AUTOCOMMIT"
        link: Any = sharing.transaction.link
        ours = link.isolation or _level(dialect.default_isolation_level) or "read-committed"
        if sharing.database != "sqlite" and _LEVELS.index(_level(name) or ours) > _LEVELS.index(ours):
            sharing.spoil(
                SetupError(
                    f"A session asked for {name} isolation inside protected work. "
                    "Give the same level to the engine, or to Onceward as isolation=."
                )
            )

    dialect.set_isolation_level = guarded


def _prepare_for_clusters(engine: Engine) -> None:
    """With asyncpg. The second listener precedes the dialect's own, whose queries would be prepared."""
    connector = AsyncpgConnector()

    def choose_host(dialect: Any, record: Any, arguments: Any, options: dict[str, Any]) -> None:
        options.setdefault("async_creator_fn", connector)

    def adapt(dbapi: Any, record: Any) -> None:
        dbapi.run_async(adapt_asyncpg)

    event.listen(engine, "do_connect", choose_host)
    event.listen(engine, "connect", adapt, insert=True)


class EngineDriver(Driver):
    def __init__(self, engine: Engine | AsyncEngine, settings: Settings, *, owned: bool = False) -> None:
        self.engine, self._owned = engine, owned
        self._sync_engine = sync = engine if isinstance(engine, Engine) else engine.sync_engine
        self.source = dialect = sync.dialect  # shared by `engine.execution_options()`, and by every pool
        self.dialect = dialect_named(dialect.name, settings)
        if dialect.driver not in _LINKS:
            raise SetupError(f"Onceward does not support {dialect.driver}. Use one of {', '.join(_LINKS)}.")
        self.writers = _places(sync.pool, settings)
        source: Any = sync.pool
        if not hasattr(source, "connect_apart"):
            source.__class__ = _joining(type(source), self.writers)
            _guard_isolation(dialect)
            if dialect.driver == "asyncpg":
                _prepare_for_clusters(sync)
        guards.install()
        self._spares: Spares = source.spares
        self._watchdog = Watchdog()
        if self.dialect.name == "sqlite" and self.writers > 1:
            self.writers, self.readers = 1, self.writers - 1
        own = sync.get_execution_options().get("isolation_level") or dialect._on_connect_isolation_level
        self._isolation = _level(own)

    async def connect(self, *, read_only: bool = False) -> Link:
        checkout = await self._spares.take() or await self._from_pool()
        extra = (self._watchdog,) if self.dialect.name == "sqlite" else ()
        inner = _LINKS[checkout.dialect.driver](checkout, *extra)
        return EngineLink(self.engine, checkout, inner, self._isolation)

    async def _from_pool(self) -> links.Checkout:
        sync = self._sync_engine
        source: Any = sync.pool
        try:
            pooled = await greenlet_spawn(_check_out, source) if sync.dialect.is_async else _check_out(source)
        except Exception as error:
            unreachable = (exc.TimeoutError, OSError, sync.dialect.loaded_dbapi.Error)
            if isinstance(error, unreachable) or self.dialect.classify(error):
                raise cannot_connect() from error
            raise
        checkout = links.Checkout(source, pooled)
        self._spares.admit(checkout)
        return checkout

    def give_back_spares(self) -> None:
        self._spares.give_back(is_async=self._sync_engine.dialect.is_async)

    async def close(self) -> None:
        if self._owned:
            sync = self._sync_engine
            await greenlet_spawn(sync.dispose) if sync.dialect.is_async else sync.dispose()


def _check_out(source: Any) -> Any:
    """What the pool's own listeners do on connecting is no part of any protected work."""
    outside = CURRENT.set(None)
    try:
        return source.connect_apart()
    finally:
        CURRENT.reset(outside)


def _places(source: pool.Pool, settings: Settings) -> int:
    """One connection is left for the rest of the application."""
    if isinstance(source, pool.StaticPool | pool.AssertionPool):
        return 1
    if isinstance(source, pool.QueuePool) and source.size() and source._max_overflow >= 0:
        return max(source.size() + source._max_overflow - 1, 1)
    return max(settings.pool_size, source.size() if isinstance(source, pool.QueuePool) else 0)


def mysql_driver(rest_of_url: str, package: str, settings: Settings, *, asynchronous: bool) -> Driver:
    try:
        url = make_url(f"mysql+{package}://{rest_of_url}")
    except exc.ArgumentError, ValueError:
        raise malformed_url("mysql") from None
    url = url.update_query_dict({"charset": "utf8mb4", "connect_timeout": "3", **url.query})
    options: dict[str, Any] = {"pool_size": settings.pool_size, "max_overflow": 1, "pool_recycle": 3600}
    engine = (create_async_engine if asynchronous else create_engine)(url, hide_parameters=True, **options)
    return EngineDriver(engine, settings, owned=True)
