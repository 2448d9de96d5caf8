"""A throwaway MariaDB or MySQL server."""

import contextlib
import uuid
from collections.abc import Iterator
from urllib.parse import urlsplit

import pymysql

from tests.support.processes import HOST, accepts_connections
from tests.support.programs import find
from tests.support.server import Server


def query(url: str, statement: str, parameters: object = None) -> list[tuple]:
    """Run one statement on a connection of its own, and return its rows, if any."""
    parts = urlsplit(url)
    where = {"host": parts.hostname, "port": parts.port, "database": parts.path[1:]}
    with pymysql.connect(**where, user=parts.username, autocommit=True) as connection:
        cursor = connection.cursor()
        cursor.execute(statement, parameters)
        return list(cursor.fetchall())


class MySQL(Server):
    """A server on loopback whose root has no password. `flavour` is "mariadb" or "mysql"."""

    def __init__(self, flavour: str = "mariadb") -> None:
        if flavour not in ("mariadb", "mysql"):
            raise ValueError(f"The flavour is mariadb or mysql, not {flavour!r}")
        self.flavour = flavour
        self._executable = find(flavour).resolve()
        super().__init__()
        self.url = f"mysql://root@{HOST}:{self.port}/mysql"
        self._storage = [
            "--no-defaults",
            f"--datadir={self.folder / 'data'}",
            f"--tmpdir={self.folder}",  # servers that share one remove each other's temporary tables
            "--innodb-flush-log-at-trx-commit=2",  # survives crash(), without waiting for the disk
            "--skip-log-bin",
        ]
        options = [
            f"--bind-address={HOST}",
            f"--port={self.port}",
            f"--socket={self.folder / 'socket'}",
            "--max-connections=500",
            "--character-set-server=utf8mb4",
            # MySQL would otherwise turn TLS on, and hide statements from the tests' proxy.
            *(["--mysqlx=OFF", "--tls-version="] if flavour == "mysql" else []),
        ]
        self.process = self.make_process([self._executable, *self._storage, *options])

    @contextlib.contextmanager
    def database(self) -> Iterator[str]:
        """The URL of a new, empty database, which is dropped afterwards."""
        name = f"test_{uuid.uuid4().hex[:16]}"
        query(self.url, f"CREATE DATABASE {name}")
        try:
            yield urlsplit(self.url)._replace(path=f"/{name}").geturl()
        finally:
            # A transaction left open would block the drop.
            sessions = query(self.url, "SELECT id FROM information_schema.processlist WHERE db = %s", [name])
            for (session,) in sessions:
                with contextlib.suppress(pymysql.MySQLError):
                    query(self.url, "KILL %s", [session])
            query(self.url, f"DROP DATABASE {name}")

    def initialise(self) -> None:
        if self.flavour == "mysql":
            self.run_tool([self._executable, *self._storage, "--initialize-insecure"])
        else:
            installer = self._executable.parents[1] / "bin" / "mariadb-install-db"
            self.run_tool(
                [installer, *self._storage, "--auth-root-authentication-method=normal", "--skip-test-db"]
            )

    def answers(self) -> bool:
        try:
            return accepts_connections(self.port) and bool(query(self.url, "SELECT 1"))
        except pymysql.OperationalError:
            return False
