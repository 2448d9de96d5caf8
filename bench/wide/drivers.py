"""One insert under a key, beside the same insert in the driver's own transaction."""

import contextlib
import sqlite3

import aiosqlite
import asyncpg

from bench.harness import Stage
from bench.tables import Table
from bench.wide.timing import cost, database, new_key
from onceward import Onceward
from onceward.core.runner import run_sync
from tests.library.drivers import DRIVERS, done, run_sql
from tests.support import mysql
from tests.support.programs import MYSQL_FLAVOUR
from tests.support.proxy import Proxy

CREATE, INSERT = "CREATE TABLE effects (name text)", "INSERT INTO effects VALUES ('paid')"
DELAY_S = 0.001
WARM_UP = 12  # psycopg prepares a statement at its sixth use
# These make a pool of their own, so there is none for the control to use.
WITHOUT_CONTROL = ("asyncpg-url", "psycopg-url", "psycopg-index", "sqlalchemy-aiomysql")


async def each_driver(stage: Stage) -> None:
    near = Table(
        "one caller", "control us", "new / control", "replay / control", "CPU us: control", "new", "replay"
    )
    far = Table(
        "1 ms away",
        "control us",
        "new / control",
        "replay / control",
        "sends: control",
        "new",
        "replay",
    )
    with mysql.MySQL(MYSQL_FLAVOUR) as mysql_server:
        for name, (fixture, _) in DRIVERS.items():
            if name in WITHOUT_CONTROL:
                continue
            kind = fixture.removesuffix("_url")
            with mysql_server.database() if kind == "mysql" else database(stage, kind) as url:
                _create_table(kind, url)
                async with _calls(name, url) as calls:
                    control, new, replay = costs = [await cost(call, 0.3, warm_up=WARM_UP) for call in calls]
                near.add(
                    name, control.us, new.us / control.us, replay.us / control.us, *(c.cpu_us for c in costs)
                )
                if kind != "sqlite":
                    far.add(name, *await _through_a_delay(name, url))
    near.show()
    far.show()


def _create_table(kind: str, url: str) -> None:
    if kind == "mysql":
        mysql.query(url, CREATE)
    else:
        with Onceward(url) as once:
            once.migrate()
            once.atomic(lambda conn: conn.execute(CREATE))


async def _through_a_delay(name: str, url: str) -> list[float]:
    times_us, sends = [], []
    with Proxy(url) as proxy:
        async with _calls(name, proxy.url) as calls:
            proxy.delay_seconds = DELAY_S / 2
            for call in calls:
                times_us.append((await cost(call, warm_up=WARM_UP)).us)
                before = proxy.client_chunks
                await done(call())
                sends.append(proxy.client_chunks - before)
    return [times_us[0], times_us[1] / times_us[0], times_us[2] / times_us[0], *sends]


@contextlib.asynccontextmanager
async def _calls(name: str, url: str):
    """The control, a new key and a replay."""
    async with contextlib.AsyncExitStack() as stack:
        kind, db = await DRIVERS[name][1](url, 1, stack)
        once = kind(db)
        stack.push_async_callback(lambda: done(once.close()))
        await done(once.migrate())

        def work(conn):
            return run_sync(run_sql(conn, INSERT)) if kind is Onceward else run_sql(conn, INSERT)

        def run(key: int):
            return once.run(work, scope="bench", operation="pay", key=key)

        yield await _control(name, db, stack), lambda: run(new_key()), lambda: run(0)


async def _control(name: str, db, stack: contextlib.AsyncExitStack):
    async def on_asyncpg() -> None:
        async with db.acquire() as conn, conn.transaction():
            await run_sql(conn, INSERT)

    async def on_a_pool_or_engine() -> None:
        transaction = db.begin() if hasattr(db, "begin") else db.connection()
        if hasattr(transaction, "__aenter__"):
            async with transaction as conn:
                await run_sql(conn, INSERT)
        else:
            with transaction as conn:
                await run_sql(conn, INSERT)

    if not isinstance(db, str):
        return on_asyncpg if isinstance(db, asyncpg.Pool) else on_a_pool_or_engine
    connect = aiosqlite.connect if name == "aiosqlite" else sqlite3.connect
    file = await done(connect(db.removeprefix("sqlite:///"), isolation_level=None))
    stack.push_async_callback(lambda: done(file.close()))
    await run_sql(file, "PRAGMA synchronous = FULL")

    async def on_sqlite() -> None:
        for statement in ("BEGIN IMMEDIATE", INSERT, "COMMIT"):
            await run_sql(file, statement)

    return on_sqlite
