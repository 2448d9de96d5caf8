"""How the threads or tasks of one piece of protected work take turns on its connection."""

import asyncio
import threading
import time
from _thread import RLock

from sqlalchemy.util import await_only

from onceward.core.runner import run_sync


class ThreadTurns(RLock):  # type: ignore[misc]  # only its stub is final
    worker = holder = staticmethod(threading.get_ident)
    drive = staticmethod(run_sync)
    take, leave = RLock.acquire, RLock.release

    async def wait(self) -> None:
        self.take()

    def runs_elsewhere(self, worker: object) -> bool:
        return worker != threading.get_ident()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class TaskTurns:
    """A fair lock that a task may take again, and that is nearly always free. `take` is for greenlets."""

    drive = staticmethod(await_only)

    def __init__(self) -> None:
        self._holder: object = None
        self._depth = 0
        self._waiting: list[tuple[object, asyncio.Future[None]]] = []

    def take(self) -> None:
        if not self._try():
            await_only(self._queue_up())

    async def wait(self) -> None:
        if not self._try():
            await self._queue_up()

    def _try(self) -> bool:
        task = asyncio.current_task()
        if self._depth and self._holder is not task:
            return False
        self._holder = task
        self._depth += 1
        return True

    async def _queue_up(self) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((asyncio.current_task(), turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # the turn had just come
                self.leave()
            raise

    def leave(self) -> None:
        self._depth -= 1
        while self._waiting and not self._depth:
            task, turn = self._waiting.pop(0)
            if not turn.cancelled():
                self._holder, self._depth = task, 1
                turn.set_result(None)

    def holder(self) -> object:
        return self._holder

    def worker(self) -> object:
        return asyncio._get_running_loop() and asyncio.current_task()  # a thread may use a second engine

    def runs_elsewhere(self, worker: object) -> bool:
        return isinstance(worker, asyncio.Task) and worker is not asyncio.current_task() and not worker.done()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
