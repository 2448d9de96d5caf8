"""Connections that Onceward holds and is not using. The gate bounds how many there can be."""

import os
from collections import defaultdict


class Idle[T]:
    def __init__(self) -> None:
        # After a fork, the parent's must be neither used nor closed.
        self._by_process: dict[int, list[T]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._by_process[os.getpid()])

    def take(self) -> T | None:
        try:
            return self._by_process[os.getpid()].pop()
        except IndexError:
            return None

    def put(self, connection: T) -> None:
        self._by_process[os.getpid()].append(connection)
