"""The events that one relay holds, and the threads or tasks that send them."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from onceward.core.errors import SetupError
from onceward.core.runner import Runner
from onceward.hops.events import Delivery, SendFailed
from onceward.hops.relay_policy import FORGOTTEN, Failure, Policy


@dataclass(slots=True, eq=False)
class Parcel:
    """A leased event. Its times are on this process's monotonic clock."""

    seq: int
    delivery: Delivery
    leased_until_s: float
    trying_since_s: float
    safe_until_s: float
    started_s: float | None = None
    finished: bool = False
    failure: Failure | None = None


class Senders:
    def __init__(
        self, runner: Runner, send: Callable[[Delivery], object], policy: Policy, wake: Callable[[], None]
    ) -> None:
        self._runner, self._send, self._policy, self._wake = runner, send, policy, wake
        self._waiting: deque[Parcel] = deque()
        self._workers = 0
        self._overdue: set[Parcel] = set()  # given up on, and still occupying a thread
        self._lock = threading.Lock()
        self.misuse: SetupError | None = None

    def add(self, parcels: list[Parcel]) -> None:
        with self._lock:
            self._waiting.extend(parcels)
            more = min(self._policy.concurrency - self._workers, len(self._waiting))
            self._workers += more
        for _ in range(more):
            self._runner.spawn(self._work())

    @property
    def stuck(self) -> bool:
        return len(self._overdue) >= self._policy.concurrency

    def withdraw(self) -> None:
        """Finish, unsent, every parcel that has not started."""
        with self._lock:
            while self._waiting:
                self._waiting.pop().finished = True

    def give_up_on(self, parcel: Parcel) -> None:
        """A thread cannot be interrupted, so its event goes back without it."""
        with self._lock:
            if not parcel.finished:
                self._overdue.add(parcel)
        self._finish(parcel, self._too_slow())
        if self.stuck:
            self.withdraw()

    async def _work(self) -> None:
        while parcel := self._next():
            try:
                await self._attempt(parcel)
            except BaseException:
                with self._lock:
                    self._workers -= 1
                raise
            self._overdue.discard(parcel)
            if len(self._waiting) == self._policy.capacity // 2:
                self._wake()  # so that more arrive before these run out
        self._wake()

    def _next(self) -> Parcel | None:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            self._workers -= 1
            return None

    async def _attempt(self, parcel: Parcel) -> None:
        now_s, timeout_s = time.monotonic(), self._policy.timeout_s
        if now_s >= parcel.leased_until_s:  # another relay may have it by now
            parcel.finished = True
            return
        if now_s + timeout_s > parcel.safe_until_s:
            parcel.failure, parcel.finished = FORGOTTEN, True
            return
        parcel.started_s = now_s
        try:
            with self._runner.limit(timeout_s):
                await self._runner.call(self._send, parcel.delivery)
        except asyncio.CancelledError as error:
            # Clients of brokers cancel what awaits a confirmation when their connection closes.
            self._finish(parcel, error)
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        except Exception as error:
            if isinstance(error, SetupError):
                self.misuse = error
            late = isinstance(error, TimeoutError) and time.monotonic() >= now_s + timeout_s - 0.01
            self._finish(parcel, self._too_slow() if late else error)
        else:
            self._finish(parcel, None)

    def _too_slow(self) -> SendFailed:
        return SendFailed(f"No answer within {self._policy.timeout_s:g} s.")

    def _finish(self, parcel: Parcel, error: BaseException | None) -> None:
        with self._lock:
            if parcel.finished:
                return
            if error is not None:
                now_s = time.monotonic()
                took_s = now_s - (parcel.started_s or now_s)
                attempt = parcel.delivery.attempt
                parcel.failure = self._policy.after(error, attempt, now_s - parcel.trying_since_s, took_s)
            parcel.finished = True
