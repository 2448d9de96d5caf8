"""Wakes queued requests in groups, so that they go through each stage of their work together.

One request runs more code than a processor's cache holds, so a group pays once for what each would fetch
again. The wait is counted in turns of the event loop, which take no time unless the loop is the bottleneck.
"""

import asyncio
import time
from functools import lru_cache

_TURNS = 6  # as many as a short transaction takes
_LONGEST_S = 0.02  # where other work makes the turns long, empty places cost more than a group saves


class Cohorts:
    """Of one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._members: list[asyncio.Future[None]] = []

    def add(self, woken: asyncio.Future[None]) -> None:
        """Members wake in the order in which they were added."""
        if not self._members:
            self._loop.call_soon(self._count_down, _TURNS, time.monotonic() + _LONGEST_S)
        self._members.append(woken)

    def _count_down(self, turns: int, until_s: float) -> None:
        if turns > 1 and time.monotonic() < until_s:
            self._loop.call_soon(self._count_down, turns - 1, until_s)
            return
        members, self._members = self._members, []
        for woken in members:
            if not woken.done():
                woken.set_result(None)


cohorts_of = lru_cache(8)(Cohorts)  # one that is dropped still wakes its members
