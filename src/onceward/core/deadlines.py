"""Timeouts that are nearly always called off, and so share one timer.

A request sets several, and `asyncio.timeout` would schedule and cancel a timer for each.
"""

import asyncio
import contextvars
import math
from collections.abc import Callable
from functools import lru_cache
from time import monotonic
from typing import Any

from onceward.core.transient import Transient

_SHORTEST_TICK_S = 0.01


class Deadlines:
    """Of one event loop. To call an alarm off, remove it from `alarms`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.alarms: dict[Callable[[], None], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._due_s = math.inf

    def add(self, alarm: Callable[[], None], seconds: float) -> None:
        self.alarms[alarm] = due_s = monotonic() + seconds
        if due_s < self._due_s:
            self._tick_at(due_s)

    def _tick_at(self, due_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._due_s = due_s
        delay_s = max(due_s - monotonic(), _SHORTEST_TICK_S)
        self._timer = self.loop.call_later(delay_s, self._tick, context=contextvars.Context())

    def _tick(self) -> None:
        now_s, self._due_s = monotonic(), math.inf
        for alarm in [alarm for alarm, due_s in self.alarms.items() if due_s <= now_s]:
            del self.alarms[alarm]
            alarm()
        if self.alarms:
            self._tick_at(min(self.alarms.values()))


deadlines_of = lru_cache(8)(Deadlines)  # one that is dropped still rings the alarms that it has


class Timeout(Transient):
    """What `asyncio.timeout` does."""

    _seconds: float
    _task: Any = None
    _deadlines: Any = None
    _cancellations: int = 0

    def __enter__(self) -> None:
        task: Any = asyncio.current_task()
        self._task, self._cancellations = task, task.cancelling()
        self._deadlines = deadlines = deadlines_of(task.get_loop())
        deadlines.add(self, self._seconds)

    def __call__(self) -> None:
        self._task.cancel()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        expired = self._deadlines.alarms.pop(self, None) is None
        if expired and self._task.uncancel() <= self._cancellations and kind is asyncio.CancelledError:
            raise TimeoutError from error
