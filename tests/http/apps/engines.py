"""SQLAlchemy for the test applications: an engine for `DATABASE_URL`, and a `Handler` on a session."""

import asyncio
import time

from sqlalchemy import create_engine, event, make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from tests.http.contract import DATABASE_URL, POOL_SIZE

SYNC_DRIVERS = {"postgresql": "psycopg", "sqlite": "pysqlite", "mysql": "pymysql"}
ASYNC_DRIVERS = {"postgresql": "asyncpg", "sqlite": "aiosqlite", "mysql": "aiomysql"}
# Onceward leaves one connection to the rest of the application.
POOLING = {"pool_size": POOL_SIZE, "max_overflow": 1}


def url_for(drivers):
    url = make_url(DATABASE_URL)
    return url.set(drivername=f"{url.drivername}+{drivers[url.drivername]}")


def prepare(engine):
    if engine.dialect.name == "sqlite":

        @event.listens_for(engine, "connect")
        def configure(connection, record):
            for setting in ("busy_timeout = 30000", "foreign_keys = ON"):
                connection.cursor().execute(f"PRAGMA {setting}")


def make_engine(*, asynchronous):
    if asynchronous:
        engine = create_async_engine(url_for(ASYNC_DRIVERS), **POOLING)
    else:
        engine = create_engine(url_for(SYNC_DRIVERS), **POOLING)
    prepare(getattr(engine, "sync_engine", engine))
    return engine


def rows(result):
    return result.all() if result.returns_rows else []


class SessionHandler:
    sleep = staticmethod(time.sleep)

    def __init__(self, once, session, refuse):
        self.session, self.refuse = session, refuse
        self.commit, self.rollback = session.commit, session.rollback
        self.on_commit, self.mark_final = once.on_commit, once.mark_final
        self.preconditions = once.preconditions

    def sql(self, statement):
        return rows(self.session.execute(text(statement)))


class AsyncSessionHandler(SessionHandler):
    sleep = staticmethod(asyncio.sleep)

    async def sql(self, statement):
        return rows(await self.session.execute(text(statement)))
