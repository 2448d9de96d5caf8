"""`claim_timeout` for SQLite, which has no server to end a silent holder's transaction."""

import threading
import time
from typing import Protocol

_CHECKS_PER_TIMEOUT = 4
_LONGEST_PAUSE_S = 1.0


class Holder(Protocol):
    def activity(self) -> object:
        """Differs from its last value if the transaction has done anything, or is another one."""

    def evict(self, activity: object) -> None: ...


class Watchdog:
    """One thread, which runs only while transactions keep coming."""

    def __init__(self) -> None:
        self.holder: Holder | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def watch(self, holder: Holder, timeout_s: float) -> None:
        with self._lock:
            self.holder = holder
            if self._thread is None or not self._thread.is_alive():  # a fork leaves no threads
                self._thread = threading.Thread(target=self._patrol, args=(timeout_s,), daemon=True)
                self._thread.start()

    def _patrol(self, timeout_s: float) -> None:
        last, since_s = None, 0.0
        while True:
            time.sleep(min(timeout_s / _CHECKS_PER_TIMEOUT, _LONGEST_PAUSE_S))
            with self._lock:
                if (holder := self.holder) is None:
                    self._thread = None
                    return
            if (activity := holder.activity()) != last:
                last, since_s = activity, time.monotonic()
            elif time.monotonic() - since_s >= timeout_s:
                holder.evict(activity)
