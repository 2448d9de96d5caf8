"""Wakes queued requests in groups, so that they go through each stage of their work together.

One request runs more code than a processor's cache holds, so a group pays once for what each would fetch
again. The wait is counted in turns of the event loop, which take no time unless the loop is the bottleneck.
"""

import asyncio
from collections.abc import Callable
from functools import lru_cache

_TURNS = 4  # a short transaction takes six; fewer gain less, and more gain nothing


class Cohorts:
    """Of one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._wakes: list[Callable[[], None]] = []

    def add(self, wake: Callable[[], None]) -> None:
        if not self._wakes:
            self._loop.call_soon(self._count_down, _TURNS)
        self._wakes.append(wake)

    def _count_down(self, turns: int) -> None:
        if turns > 1:
            self._loop.call_soon(self._count_down, turns - 1)
            return
        wakes, self._wakes = self._wakes, []
        for wake in wakes:
            wake()


cohorts_of = lru_cache(8)(Cohorts)
