"""A throwaway Redis server."""

import socket

from tests.support.processes import HOST
from tests.support.programs import find
from tests.support.server import Server


class Redis(Server):
    """Keywords are Redis's own settings, such as `appendfsync`."""

    def __init__(self, **settings: object) -> None:
        executable = find("redis")
        super().__init__()
        self.url = f"redis://{HOST}:{self.port}/0"
        settings = {"bind": HOST, "port": self.port, "dir": self.folder, "save": "", **settings}
        options = [part for name, value in settings.items() for part in (f"--{name}", value)]
        self.process = self.make_process([executable, *options])

    def answers(self) -> bool:
        try:
            with socket.create_connection((HOST, self.port), timeout=5) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(64).startswith(b"+PONG")
        except OSError:
            return False
