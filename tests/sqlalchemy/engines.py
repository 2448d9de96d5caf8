"""One face for sync and async engines. A test's code is sync, and runs in a greenlet on an async engine."""

import asyncio
import itertools

from sqlalchemy import Integer, String, column, create_engine, make_url, select, table
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import DeclarativeBase, Session, mapped_column
from sqlalchemy.util import await_only, greenlet_spawn

from onceward import AsyncOnceward, Onceward
from onceward.sqlalchemy import next_version

# name: (database, SQLAlchemy's name for the driver, whether it is async)
ENGINES = {
    "pysqlite": ("sqlite", "pysqlite", False),
    "aiosqlite": ("sqlite", "aiosqlite", True),
    "psycopg": ("postgres", "psycopg", False),
    "psycopg-async": ("postgres", "psycopg", True),
    "psycopg2": ("postgres", "psycopg2", False),
    "asyncpg": ("postgres", "asyncpg", True),
    "pymysql": ("mysql", "pymysql", False),
    "aiomysql": ("mysql", "aiomysql", True),
}


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    name = mapped_column(String(50), primary_key=True)


class Account(Base):
    __tablename__ = "accounts"
    id = mapped_column(Integer, primary_key=True, autoincrement=False)
    balance = mapped_column(Integer, nullable=False)
    version = mapped_column(Integer, nullable=False)
    __mapper_args__ = {"version_id_col": version, "version_id_generator": next_version}  # noqa: RUF012


def engine_url(package, url):
    url = make_url(url)
    return url.set(drivername=f"{url.drivername}+{ENGINES[package][1]}")


class App:
    def __init__(self, package, url, **engine_options):
        self.package, self.url = package, url
        self.database, _, self.is_async = ENGINES[package]
        make = create_async_engine if self.is_async else create_engine
        self.given_engine = make(engine_url(package, url), **engine_options)
        self.engine = self.given_engine.sync_engine if self.is_async else self.given_engine
        self.once = self.onceward()
        self._keys = itertools.count()

    def onceward(self, **options):
        return (AsyncOnceward if self.is_async else Onceward)(self.given_engine, **options)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *raised):
        await self.call(self.engine.dispose)

    def call(self, function, *args):
        return (greenlet_spawn if self.is_async else asyncio.to_thread)(function, *args)

    def done(self, result):
        """Inside `call`, the result of one of Onceward's methods."""
        return await_only(result) if self.is_async else result

    def adapt(self, work):
        return (lambda conn: conn.run_sync(work)) if self.is_async else work

    def protected(self, work, key=None, once=None):
        """Inside `call`."""
        key = f"key {next(self._keys)}" if key is None else key
        return self.done((once or self.once).run(self.adapt(work), scope="alice", operation="pay", key=key))

    async def run(self, work, key=None, once=None):
        return await self.call(self.protected, work, key, once)

    async def create_tables(self):
        await self.call(lambda: self.done(self.once.migrate()))
        await self.call(Base.metadata.create_all, self.engine)

    def session(self, **options):
        return Session(self.engine, **options)

    def note(self, name):
        with self.session() as session:
            session.add(Note(name=name))
            session.commit()

    async def column(self, query):
        def read():
            with self.engine.connect() as conn:
                return sorted(conn.scalars(query))

        return await self.call(read)

    async def notes(self):
        return await self.column(select(Note.name))

    async def keys(self):
        return await self.column(select(_KEYS.c.idempotency_key))


_KEYS = table("onceward_records", column("idempotency_key"))
