"""Connections that Onceward holds and is not using. The gate bounds how many there can be."""

import os


class Idle[T]:
    def __init__(self) -> None:
        self._by_process: dict[int, list[T]] = {}

    @property
    def _connections(self) -> list[T]:
        # After a fork, the parent's must be neither used nor closed.
        return self._by_process.setdefault(os.getpid(), [])

    def take(self) -> T | None:
        try:
            return self._connections.pop()
        except IndexError:
            return None

    def put(self, connection: T) -> None:
        self._connections.append(connection)
