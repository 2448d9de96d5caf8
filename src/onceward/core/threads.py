"""The threads in which callers on an event loop use a sync driver.

A request visits them up to three times. `ThreadPoolExecutor` takes a dozen locks for each visit, and picks
the thread that has slept longest, which together cost a FastAPI route about 7% of its throughput.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from weakref import WeakSet

Job = Callable[[], None]

_IDLE_S = 10.0
_ALL: WeakSet[Threads] = WeakSet()


class Threads:
    """A thread starts when none is idle, and ends when it has long been."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.reset()
        _ALL.add(self)

    def reset(self) -> None:
        self._unstarted = self._most
        self._idle: list[SimpleQueue[Job]] = []  # each thread's inbox
        self._backlog: deque[Job] = deque()
        self._lock = threading.Lock()

    def run(self, job: Job) -> None:
        """`job` must not raise."""
        with self._lock:
            if self._idle:
                self._idle.pop().put(job)
            elif self._unstarted:
                inbox = SimpleQueue[Job]()
                inbox.put(job)
                threading.Thread(target=self._work, args=(inbox,), name="onceward", daemon=True).start()
                self._unstarted -= 1
            else:
                self._backlog.append(job)

    def _work(self, inbox: SimpleQueue[Job]) -> None:
        while True:
            try:
                inbox.get(timeout=_IDLE_S)()
            except Empty:
                with self._lock:
                    if inbox.empty():
                        self._idle.remove(inbox)
                        self._unstarted += 1
                        return
            else:
                with self._lock:
                    if self._backlog:
                        inbox.put(self._backlog.popleft())
                    else:
                        self._idle.append(inbox)


def _after_fork() -> None:
    """The child has none of the threads, and would wait for ever for one that it took for idle."""
    for each in _ALL:
        each.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
