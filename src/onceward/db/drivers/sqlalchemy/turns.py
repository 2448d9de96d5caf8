"""How the threads or tasks of one piece of protected work take turns on its connection."""

import asyncio
import threading
import time

from sqlalchemy.util import await_only

from onceward.core.runner import run_sync


class ThreadTurns:
    def __init__(self) -> None:
        self._lock = threading.RLock()

    def take(self) -> None:
        self._lock.acquire()

    async def wait(self) -> None:
        self._lock.acquire()

    def leave(self) -> None:
        self._lock.release()

    def worker(self) -> object:
        return threading.get_ident()

    def runs_elsewhere(self, worker: object) -> bool:
        return worker != threading.get_ident()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class TaskTurns:
    """A lock that a task may take again. `take` is for SQLAlchemy's greenlets."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._holder: object = None
        self._depth = self._waiting = 0

    def take(self) -> None:
        (await_only if self._depth or self._waiting else run_sync)(self.wait())

    async def wait(self) -> None:
        task = asyncio.current_task()
        if self._holder is not task:
            self._waiting += 1
            try:
                await self._lock.acquire()
            finally:
                self._waiting -= 1
            self._holder = task
        self._depth += 1

    def leave(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder = None
            self._lock.release()

    def worker(self) -> object:
        return asyncio._get_running_loop() and asyncio.current_task()  # a thread may use a second engine

    def runs_elsewhere(self, worker: object) -> bool:
        return isinstance(worker, asyncio.Task) and worker is not asyncio.current_task() and not worker.done()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
