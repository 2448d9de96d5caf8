"""A throwaway PostgreSQL server, and fresh databases on it or on any compatible server."""

import contextlib
import signal
import uuid
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

import psycopg

from tests.support.processes import HOST
from tests.support.programs import find
from tests.support.server import Server


def query(url: str, statement: str, parameters: object = None) -> list[tuple]:
    """Run one statement on a connection of its own, and return its rows, if any."""
    with psycopg.connect(url, autocommit=True, connect_timeout=10) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else []


@contextlib.contextmanager
def fresh_database(server_url: str) -> Iterator[str]:
    """The URL of a new, empty database, which is dropped afterwards."""
    name = f"test_{uuid.uuid4().hex[:16]}"
    query(server_url, f"CREATE DATABASE {name}")
    try:
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    finally:
        try:
            query(server_url, f"DROP DATABASE {name} WITH (FORCE)")
        except psycopg.errors.SyntaxError, psycopg.errors.FeatureNotSupported:
            query(server_url, f"DROP DATABASE {name}")  # not every compatible server has FORCE


def answers_queries(url: str) -> bool:
    try:
        return bool(query(url, "SELECT 1"))
    except psycopg.OperationalError:
        return False


class Postgres(Server):
    """A server on loopback with trust authentication.

    Without `fsync`, commits still survive `crash()`, because the operating system stays up.
    """

    def __init__(self, *, fsync: bool = False, settings: Mapping[str, object] | None = None) -> None:
        self.bin = find("postgres").resolve().parent
        super().__init__()
        self.url = f"postgresql://postgres@{HOST}:{self.port}/postgres"
        self.data = self.folder / "data"
        settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 500,
            "fsync": "on" if fsync else "off",
            "full_page_writes": "on" if fsync else "off",
            "synchronous_commit": "on",
            **(settings or {}),
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        self.process = self.make_process([self.bin / "postgres", "-D", self.data, *options])

    def database(self) -> contextlib.AbstractContextManager[str]:
        return fresh_database(self.url)

    def initialise(self) -> None:
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        self.run_tool([self.bin / "initdb", *options, self.data])

    def answers(self) -> bool:
        return answers_queries(self.url)

    def stop(self) -> None:
        self.shut_down(signal.SIGINT)  # SIGTERM would wait for the clients to leave

    def crash(self) -> None:
        self.shut_down(signal.SIGQUIT)  # no checkpoint; unlike SIGKILL, it gives back the shared memory
