"""One async face for every driver, so that one conformance suite runs over them all.

A test's work is `async def work(sql)`, where `await sql(text)` gives rows. For a sync driver the whole call
runs in a thread, where nothing that the work awaits really suspends.

To add a driver, add a function to DRIVERS.
"""

import asyncio
import contextvars
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from inspect import isawaitable

import asyncpg
import psycopg_pool
from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from onceward import AsyncOnceward, Onceward
from onceward.core.runner import run_sync
from onceward.db.mysql import commits_implicitly
from tests.support import mysql

THREADS = ThreadPoolExecutor(128)


async def done(result):
    return await result if isawaitable(result) else result


async def run_sql(conn, text):
    if isinstance(conn, asyncpg.Connection):
        return [tuple(row) for row in await conn.fetch(text)]
    if hasattr(conn, "exec_driver_sql"):
        result = await done(conn.exec_driver_sql(text, execution_options={"no_parameters": True}))
        return [tuple(row) for row in result] if result.returns_rows else []
    cursor = await done(conn.execute(text))
    return [tuple(row) for row in await done(cursor.fetchall())] if cursor.description else []


async def sqlite_sync(url, size, stack):
    return Onceward, url


async def sqlite_async(url, size, stack):
    return AsyncOnceward, url


async def asyncpg_pool(url, size, stack):
    return AsyncOnceward, await stack.enter_async_context(asyncpg.create_pool(url, min_size=0, max_size=size))


async def psycopg_pool_sync(url, size, stack):
    return Onceward, stack.enter_context(
        psycopg_pool.ConnectionPool(url, min_size=size, open=False, timeout=5)
    )


async def psycopg_pool_async(url, size, stack):
    pool = psycopg_pool.AsyncConnectionPool(url, min_size=size, open=False, timeout=5)
    return AsyncOnceward, await stack.enter_async_context(pool)


async def postgres_url_sync(url, size, stack):
    return Onceward, url


async def postgres_url_async(url, size, stack):
    return AsyncOnceward, url


def by_index(opener):
    """The claim for distributed engines, at the isolation level that they default to."""

    async def with_the_index_claim(url, size, stack):
        kind, db = await opener(url, size, stack)
        return functools.partial(kind, claim="index", isolation="serializable"), db

    return with_the_index_claim


def engine_of(package, *, asynchronous=False):
    async def make(url, size, stack):
        url = make_url(url)
        url = url.set(drivername=f"{url.drivername}+{package}")
        pooling = {"pool_size": size, "max_overflow": 1}  # Onceward leaves one connection to the application
        engine = (create_async_engine if asynchronous else create_engine)(url, **pooling)
        (stack.push_async_callback if asynchronous else stack.callback)(engine.dispose)
        return AsyncOnceward if asynchronous else Onceward, engine

    return make


async def mysql_url_async(url, size, stack):
    return AsyncOnceward, url


# name: (the fixture that gives a database's URL, what to give Onceward)
DRIVERS = {
    "sqlite3": ("sqlite_url", sqlite_sync),
    "aiosqlite": ("sqlite_url", sqlite_async),
    "asyncpg": ("postgres_url", asyncpg_pool),
    "asyncpg-url": ("postgres_url", postgres_url_async),
    "psycopg": ("postgres_url", psycopg_pool_sync),
    "psycopg-async": ("postgres_url", psycopg_pool_async),
    "psycopg-url": ("postgres_url", postgres_url_sync),
    "sqlalchemy-pysqlite": ("sqlite_url", engine_of("pysqlite")),
    "sqlalchemy-aiosqlite": ("sqlite_url", engine_of("aiosqlite", asynchronous=True)),
    "sqlalchemy-psycopg": ("postgres_url", engine_of("psycopg")),
    "sqlalchemy-psycopg2": ("postgres_url", engine_of("psycopg2")),
    "sqlalchemy-asyncpg": ("postgres_url", engine_of("asyncpg", asynchronous=True)),
    "sqlalchemy-pymysql": ("mysql_url", engine_of("pymysql")),
    "sqlalchemy-aiomysql": ("mysql_url", mysql_url_async),  # an engine that Onceward makes
    "asyncpg-index": ("postgres_url", by_index(asyncpg_pool)),
    "psycopg-index": ("postgres_url", by_index(postgres_url_sync)),
}


class Sql:
    def __init__(self, conn, sync):
        self.conn, self.sync = conn, sync

    async def __call__(self, text):
        return await run_sql(self.conn, text)

    async def sleep(self, seconds):
        if self.sync:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)

    async def until(self, event):
        """Wait for a threading.Event."""
        deadline = time.monotonic() + 60
        while not event.is_set():
            assert time.monotonic() < deadline
            await self.sleep(0.002)


class Process:
    """One `Onceward` with its own connections, as another process would have."""

    def __init__(self, once, db, url=""):
        self.once, self.db, self.url = once, db, url
        self.sync = isinstance(once, Onceward)

    async def call(self, method, *args, **options):
        if not self.sync:
            return await method(*args, **options)
        call = functools.partial(contextvars.copy_context().run, method, *args, **options)
        return await asyncio.get_running_loop().run_in_executor(THREADS, call)

    def adapt(self, work):
        if self.sync:
            return lambda conn, *args: run_sync(work(Sql(conn, True), *args))
        return lambda conn, *args: work(Sql(conn, False), *args)

    async def run(self, work, key="k", scope="alice", operation="pay", **options):
        return await self.call(
            self.once.run, self.adapt(work), key=key, scope=scope, operation=operation, **options
        )

    async def run_batch(self, work, items):
        return await self.call(self.once.run_batch, self.adapt(work), items)

    async def sql(self, text):
        if self.url.startswith("mysql") and commits_implicitly(text):
            return mysql.query(self.url, text)
        return await self.call(self.once.atomic, self.adapt(lambda sql: sql(text)))

    async def effects(self):
        return sorted(name for (name,) in await self.sql("SELECT name FROM effects"))

    async def records(self):
        return sorted(key for (key,) in await self.sql("SELECT idempotency_key FROM onceward_records"))

    def __getattr__(self, name):
        return functools.partial(self.call, getattr(self.once, name))


class Database:
    def __init__(self, driver, url):
        self.driver, self.url = driver, url
        self.stack = AsyncExitStack()
        self.sqlite = url.startswith("sqlite")
        self.postgres = url.startswith("postgres")

    async def process(self, url=None, pool_size=4, **options):
        kind, db = await DRIVERS[self.driver][1](url or self.url, pool_size, self.stack)
        process = Process(kind(db, pool_size=pool_size, **options), db, self.url)
        self.stack.push_async_callback(process.close)
        return process


async def reached(event):
    await Sql(None, sync=False).until(event)


def effect(name, value="done"):
    async def work(sql):
        await sql(f"INSERT INTO effects (name) VALUES ('{name}')")
        return value

    return work
