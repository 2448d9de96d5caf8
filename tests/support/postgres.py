"""A throwaway PostgreSQL server, and fresh databases on it or on any compatible server."""

import contextlib
import shutil
import signal
import subprocess
import uuid
from collections.abc import Iterator, Mapping
from typing import Self
from urllib.parse import urlsplit

import psycopg

from tests.support.processes import HOST, Process, free_port, server_folder, unprivileged_user
from tests.support.programs import find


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
        except (psycopg.errors.SyntaxError, psycopg.errors.FeatureNotSupported):
            query(server_url, f"DROP DATABASE {name}")  # not every compatible server has FORCE


class Postgres:
    """A server on loopback with trust authentication. As a context manager it is started, then removed.

    Without `fsync`, commits still survive `crash()`, because the operating system stays up.
    """

    def __init__(self, *, fsync: bool = False, settings: Mapping[str, object] | None = None) -> None:
        self.bin = find("postgres").resolve().parent
        self.port = free_port()
        self.url = f"postgresql://postgres@{HOST}:{self.port}/postgres"
        self.folder = server_folder("postgres")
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
        self.process = Process(
            [
                self.bin / "postgres",
                "-D",
                self.data,
                *(f"--{name}={value}" for name, value in settings.items()),
            ],
            port=self.port,
            cwd=self.folder,
            ready=self._answers,
            user=unprivileged_user(),
        )

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def database(self) -> contextlib.AbstractContextManager[str]:
        return fresh_database(self.url)

    def start(self) -> None:
        """Start it unless it runs, and wait until it answers queries."""
        if not self.data.exists():
            self._initialise()
        if not self.process.running:
            self.process.start()

    def stop(self) -> None:
        """Shut down cleanly, ending every session."""
        self._shut_down(signal.SIGINT)

    def crash(self) -> None:
        """Stop at once with no checkpoint, so that the next start recovers from the log."""
        self._shut_down(signal.SIGQUIT)

    def restart(self) -> None:
        self.stop()
        self.start()

    def close(self) -> None:
        try:
            self.crash()  # unlike SIGKILL, this gives back the shared memory
        finally:
            self.process.close()
            shutil.rmtree(self.folder, ignore_errors=True)

    def _shut_down(self, signal_number: int) -> None:
        if self.process.running:
            self.process.thaw()
            self.process.signal(signal_number)
            self.process.wait()

    def _initialise(self) -> None:
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        done = subprocess.run(
            [self.bin / "initdb", *options, self.data],
            cwd=self.folder,
            user=unprivileged_user(),
            capture_output=True,
            text=True,
            timeout=120,
        )
        if done.returncode:
            raise RuntimeError(f"initdb failed:\n{done.stderr}")

    def _answers(self) -> bool:
        try:
            return bool(query(self.url, "SELECT 1"))
        except psycopg.OperationalError:
            return False
