"""The threads in which callers on an event loop use a sync driver.

A request visits them up to three times. `ThreadPoolExecutor` takes a dozen locks for each visit, and picks
the thread that has slept longest, which together cost a FastAPI route about 7% of its throughput.
"""

import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue

Job = Callable[[], None]

_IDLE_S = 10.0


class Threads:
    """A thread starts when none is idle, and ends when it has long been."""

    def __init__(self, most: int) -> None:
        self._unstarted = most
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
