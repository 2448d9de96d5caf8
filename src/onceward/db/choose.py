"""Finds the driver for whatever an application passes as its database."""

from importlib.util import find_spec
from typing import Any

from onceward.core.errors import SetupError
from onceward.core.ports import Driver
from onceward.core.settings import Settings
from onceward.db.dialects import dialect_named
lazy from onceward.db.drivers.asyncpg import AsyncpgDriver, AsyncpgUrlDriver
lazy from onceward.db.drivers.psycopg import PsycopgDriver, PsycopgUrlDriver
lazy from onceward.db.drivers.sqlalchemy.driver import EngineDriver, mysql_driver
lazy from onceward.db.drivers.sqlite import SqliteDriver


def driver_for(db: Any, settings: Settings, *, asynchronous: bool) -> Driver:
    if isinstance(db, Driver):
        return db
    if isinstance(db, str):
        return _from_url(db.strip(), settings, asynchronous)
    # By name, so that no driver is imported only to be ruled out.
    classes = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(db).__mro__}
    if classes & {"sqlalchemy.Engine", "sqlalchemy.AsyncEngine"}:
        _require_kind(asynchronous, is_async="sqlalchemy.AsyncEngine" in classes)
        if db.dialect.is_async and not asynchronous:
            raise SetupError("This engine has an async driver. Pass its AsyncEngine to AsyncOnceward.")
        return EngineDriver(db, settings)
    if "asyncpg.Pool" in classes:
        _require_kind(asynchronous, is_async=True)
        return AsyncpgDriver(db, dialect_named("postgresql", settings))
    if "psycopg_pool.BasePool" in classes:
        _require_kind(asynchronous, is_async="psycopg_pool.AsyncConnectionPool" in classes)
        return PsycopgDriver(db, dialect_named("postgresql", settings), asynchronous=asynchronous)
    raise SetupError(
        f"The database must be a URL, a SQLAlchemy engine, or an asyncpg or psycopg pool; "
        f"got {type(db).__name__}."
    )


def _require_kind(asynchronous: bool, *, is_async: bool) -> None:
    if asynchronous != is_async:
        kind, name = ("an async", "AsyncOnceward") if is_async else ("a sync", "Onceward")
        raise SetupError(f"This is {kind} database. Pass it to {name}.")


def _from_url(url: str, settings: Settings, asynchronous: bool) -> Driver:
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme == "sqlite":
        if not rest.startswith("/") or rest in ("/", "/:memory:"):
            raise SetupError("A SQLite URL names a file: sqlite:///relative.db or sqlite:////absolute.db.")
        if "?" in rest:  # it would become part of the name of a new, empty file
            raise SetupError("A SQLite URL takes no options. Remove the ? and what follows it.")
        return SqliteDriver(rest[1:], settings.pool_size, asynchronous=asynchronous)
    if scheme in ("postgresql", "postgres", "postgresql+asyncpg", "postgresql+psycopg"):
        return _postgres(f"postgresql://{rest}", scheme.partition("+")[2], settings, asynchronous)
    name, _, package = scheme.partition("+")
    if name in ("mysql", "mariadb") and package in ("", "pymysql", "aiomysql"):
        return _mysql(rest, package or ("aiomysql" if asynchronous else "pymysql"), settings, asynchronous)
    raise SetupError("The database URL must start with sqlite:///, postgresql:// or mysql://.")


def _mysql(rest_of_url: str, package: str, settings: Settings, asynchronous: bool) -> Driver:
    _require_kind(asynchronous, is_async=package == "aiomysql")
    if not (find_spec("sqlalchemy") and find_spec(package)):
        raise SetupError("MySQL needs a driver. Install Onceward with its [mysql] extra.")
    return mysql_driver(rest_of_url, package, settings, asynchronous=asynchronous)


def _postgres(url: str, package: str, settings: Settings, asynchronous: bool) -> Driver:
    usable = [package] if package else ["asyncpg", "psycopg"] if asynchronous else ["psycopg"]
    package = next(filter(find_spec, usable), "")
    if not package:
        raise SetupError(f"PostgreSQL needs a driver. Install Onceward with its [{usable[0]}] extra.")
    if package == "asyncpg":
        _require_kind(asynchronous, is_async=True)
        return AsyncpgUrlDriver(url, settings.pool_size, dialect_named("postgresql", settings))
    return PsycopgUrlDriver(
        url, settings.pool_size, dialect_named("postgresql", settings), asynchronous=asynchronous
    )
