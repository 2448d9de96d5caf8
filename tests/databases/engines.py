"""Each kind of database, reached without Onceward so that tests can see what it really holds."""

import contextlib
import re
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pymysql
from click.testing import CliRunner
from pymysql.constants import CLIENT

from onceward import Onceward
from onceward.cli import main
from onceward.core.runner import run_sync
from tests.library.drivers import run_sql
from tests.support import mysql, postgres

KEY = {"scope": "s", "operation": "o", "key": "k"}

# name: (the fixture that gives its URL, the claim)
ENGINES = {
    "sqlite": ("sqlite_url", "auto"),
    "postgres": ("postgres_url", "auto"),
    "index": ("postgres_url", "index"),
    "mysql": ("mysql_url", "auto"),
}

_POSTGRES_SCHEMA = """
SELECT concat_ws(' ', table_name, column_name, ordinal_position, data_type, is_nullable, collation_name,
    column_default, is_identity)
FROM information_schema.columns WHERE table_schema = 'public'
UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
UNION ALL SELECT relname::text FROM pg_class WHERE relnamespace = 'public'::regnamespace
UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'public'::regnamespace
"""


class Engine:
    def __init__(self, url, claim="auto"):
        self.url, self.claim = url, claim
        self.kind = urlsplit(url).scheme

    def once(self, **options):
        return Onceward(self.url, claim=self.claim, **options)

    def query(self, sql):
        if self.kind != "sqlite":
            return (mysql if self.kind == "mysql" else postgres).query(self.url, sql)
        with contextlib.closing(
            sqlite3.connect(self.url[10:], timeout=30, isolation_level=None)
        ) as connection:
            return connection.execute(sql).fetchall()

    def run_script(self, script):
        if self.kind == "sqlite":
            with contextlib.closing(sqlite3.connect(self.url[10:])) as connection:
                connection.executescript(script)
        elif self.kind == "mysql":
            with self.connect_mysql(autocommit=True, client_flag=CLIENT.MULTI_STATEMENTS) as connection:
                cursor = connection.cursor()
                cursor.execute(script)
                while cursor.nextset():
                    pass
        else:
            self.query(script)

    def connect_mysql(self, **options):
        parts = urlsplit(self.url)
        where = {"host": parts.hostname, "port": parts.port, "database": parts.path[1:]}
        return pymysql.connect(**where, user=parts.username, **options)

    def schema(self):
        if self.kind == "mysql":
            rows = [self.query(f"SHOW CREATE TABLE {name}")[0][1:] for (name,) in self.query("SHOW TABLES")]
        else:
            rows = self.query("SELECT sql FROM sqlite_master" if self.kind == "sqlite" else _POSTGRES_SCHEMA)
        return sorted(re.sub(r"\s+", " ", text) for (text,) in rows if text)

    def cli(self, *arguments, **options):
        return CliRunner().invoke(main, [*arguments, "--db", self.url], catch_exceptions=False, **options)


def execute(connection, text):
    return run_sync(run_sql(connection, text))


def effect(name):
    def work(connection):
        execute(connection, f"INSERT INTO effects VALUES ('{name}')")
        return name

    return work


@contextlib.contextmanager
def holding(once, then=None, **key):
    """Another thread holds the key inside this block, and has finished its work after it."""
    started, finish = threading.Event(), threading.Event()

    def work(connection):
        started.set()
        assert finish.wait(60)
        return (then or effect("holder"))(connection)

    with ThreadPoolExecutor(1) as pool:
        holder = pool.submit(once.run, work, **KEY | key)
        try:
            assert started.wait(60)
            yield holder
        finally:
            finish.set()
