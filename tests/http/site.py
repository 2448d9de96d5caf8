"""Two processes of one application on one database, and a client's view of them."""

import contextlib
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support import mysql, postgres
from tests.support.processes import wait_until
from tests.support.proxy import Proxy
from tests.support.transport import PoolPerThread

TABLES = [
    "CREATE TABLE effects (name varchar(64) NOT NULL)",
    "CREATE TABLE tokens (token varchar(64) PRIMARY KEY, caller varchar(64) NOT NULL)",
    "CREATE TABLE documents (name varchar(64) PRIMARY KEY, version integer NOT NULL)",
    "CREATE TABLE parents (id integer PRIMARY KEY)",
    "INSERT INTO tokens VALUES ('ann', 'ann'), ('ann-refreshed', 'ann'), ('bob', 'bob'), ('nobody', '')",
]
DEFERRED = "CREATE TABLE children (parent integer REFERENCES parents DEFERRABLE INITIALLY DEFERRED)"


class Site:
    """The second process reaches a database server through `proxy`, and is the one that tests kill."""

    def __init__(self, pair, url, marks, stack):
        self.pair, self.database_url, self.marks = pair, url, marks
        for statement in TABLES if pair.database == "mysql" else [*TABLES, DEFERRED]:
            self.sql(statement)
        self.proxy = None if pair.database == "sqlite" else stack.enter_context(Proxy(url))
        self.first = stack.enter_context(pair.server(env={"DATABASE_URL": url, "MARKS": str(marks)}))
        proxied = self.proxy.url if self.proxy else url
        self._second = pair.server(env={"DATABASE_URL": proxied, "MARKS": str(marks)})
        stack.callback(self._second.close)
        # No connection is kept, so that none is found closed by a server's idle timeout or death.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        transport = PoolPerThread(limits=limits)
        self.client = stack.enter_context(httpx.Client(timeout=90, transport=transport, trust_env=False))
        self.threads = stack.enter_context(ThreadPoolExecutor(100))

    @property
    def second(self):
        return self._second if self._second.running else self._second.start()

    @property
    def output(self):
        return self.first.output + self._second.output

    def sql(self, statement):
        if self.pair.database != "sqlite":
            return (mysql if self.pair.database == "mysql" else postgres).query(self.database_url, statement)
        path = self.database_url.removeprefix("sqlite:///")
        with contextlib.closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()


class Intent:
    """One thing that a client wants done, with its own key and its own name for its effects."""

    def __init__(self, site):
        self.site = site
        self.name = self.key = uuid.uuid4().hex

    def send(self, do="write commit", path="/do", *, to=None, method="POST", token="ann", **request):
        """`keys` lists the Idempotency-Key headers. The rest is as httpx takes it."""
        headers = [("X-Do", do.strip()), ("X-Name", self.name), ("Authorization", f"Bearer {token}")]
        headers += [("Idempotency-Key", key) for key in request.pop("keys", [self.key])]
        headers += request.pop("headers", {}).items()
        if not request.keys() & {"json", "content", "data", "files"}:
            request["json"] = {"amount": 10}
        url = (to or self.site.first).url + path
        return self.site.client.request(method, url, headers=headers, **request)

    def start(self, *args, **options):
        return self.site.threads.submit(self.send, *args, **options)

    @contextlib.contextmanager
    def held(self, do="write commit hold", *args, **options):
        """Gives the future answer of a request whose handler stands at `hold` until the block ends."""
        answer = self.start(do, *args, **options)
        try:
            wait_until(lambda: self.count("held") or answer.done(), what="the handler to be reached")
            assert not answer.done(), answer.result().text
            yield answer
        finally:
            self.release()

    def release(self):
        (self.site.marks / f"{self.name}.released").touch()

    def count(self, mark):
        path = self.site.marks / f"{self.name}.{mark}"
        return path.stat().st_size if path.exists() else 0

    @property
    def runs(self):
        return self.count("ran")

    @property
    def effects(self):
        return self.site.sql(f"SELECT count(*) FROM effects WHERE name = '{self.name}'")[0][0]


def is_replay(response):
    return response.headers.get("Idempotent-Replayed") == "true"


def assert_fresh(response, status=201):
    assert (response.status_code, is_replay(response)) == (status, False), response.text


def assert_replays(retry, first):
    assert (retry.status_code, is_replay(retry)) == (first.status_code, True), retry.text
    assert retry.content == first.content


def assert_problem(response, status, code):
    assert response.status_code == status, response.text
    assert response.headers["Content-Type"] == "application/problem+json"
    problem = response.json()
    assert (problem["type"], problem["status"]) == (f"urn:onceward:{code}", status)
    assert problem["detail"]
    assert not is_replay(response)
