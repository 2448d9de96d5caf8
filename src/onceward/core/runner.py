"""The two ways to run an operation.

Every operation is written once, as a coroutine. Under asyncio it is awaited. For a sync caller, all that it
awaits blocks instead of suspending, so `run_sync` finishes it in one step with no event loop.
"""

import asyncio
import contextvars
import functools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from inspect import isawaitable, iscoroutine
from typing import Any, Concatenate, Protocol

from msgspec import field

from onceward.core.cohorts import cohorts_of
from onceward.core.deadlines import Timeout, deadlines_of
from onceward.core.errors import SetupError
from onceward.core.threads import Threads
from onceward.core.transient import Transient

type Operation[T] = Coroutine[Any, Any, T]
Limit = Callable[[float], AbstractContextManager[object]]


class _Unlimited(Transient):
    _seconds: float

    def __enter__(self) -> None:
        pass

    def __exit__(self, *raised: object) -> None:
        pass


def run_sync[T](operation: Operation[T]) -> T:
    try:
        operation.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    operation.close()
    raise SetupError("Sync code tried to wait for an event loop. Use the async interface here.")


def blocking[T, **P](method: Callable[Concatenate[Any, P], Operation[T]]) -> Callable[Concatenate[Any, P], T]:
    """The sync form of an async method."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_sync(method(self, *args, **kwargs))

    return call


class BlockingContext[T]:
    """The sync form of an async context manager."""

    def __init__(self, inner: AbstractAsyncContextManager[T]) -> None:
        self._inner = inner

    def __enter__(self) -> T:
        return run_sync(self._inner.__aenter__())

    def __exit__(self, *raised: Any) -> bool | None:
        return run_sync(self._inner.__aexit__(*raised))


class Signal(Protocol):
    """Wakes one waiter, once. Any thread may set it."""

    def set(self) -> None: ...

    def set_with_others(self) -> None:
        """On an event loop, the waiter wakes a little later, with any others that are set meanwhile."""

    async def wait(self, timeout_s: float) -> None: ...


class Runner(ABC):
    """How an operation waits, and how it calls the database and the application."""

    # Raises TimeoutError after so many seconds, where the driver can be interrupted.
    limit: Limit = _Unlimited
    signal: Callable[[], Signal]

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    def spawn(self, operation: Operation[None]) -> None:
        """Run `operation` in the background, outside the caller's context."""

    @abstractmethod
    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the application's code."""

    def io[T](self, operation: Operation[T]) -> Awaitable[T]:
        """Run an operation that uses the driver."""
        return operation

    def shield[T](self, operation: Operation[T]) -> Awaitable[T]:
        """Finish `operation` even if the caller is cancelled."""
        return operation

    def wake(self, signals: Sequence[Signal], at_once: int) -> None:
        """Set them all. On an event loop, other work gets a turn after each `at_once` of them."""
        for signal in signals:
            signal.set()


class _ThreadSignal:
    def __init__(self) -> None:
        self._event = threading.Event()

    def set(self) -> None:
        self._event.set()

    set_with_others = set

    async def wait(self, timeout_s: float) -> None:
        self._event.wait(timeout_s)


class SyncRunner(Runner):
    signal: Callable[[], Signal] = _ThreadSignal

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def spawn(self, operation: Operation[None]) -> None:
        isolated = contextvars.Context().run
        threading.Thread(target=isolated, args=(run_sync, operation), name="onceward", daemon=True).start()

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        result = function(*args)
        if iscoroutine(result):
            result.close()
            raise SetupError("Onceward was given an async function. Use AsyncOnceward for it.")
        return result


class _LoopSignal(Transient):
    _woken: asyncio.Future[None] = field(default_factory=asyncio.Future)
    _thread: int = field(default_factory=threading.get_ident)

    def set(self) -> None:
        if threading.get_ident() != self._thread:
            self._woken.get_loop().call_soon_threadsafe(self.set)
        elif not self._woken.done():
            self._woken.set_result(None)

    def set_with_others(self) -> None:
        if threading.get_ident() == self._thread:
            cohorts_of(self._woken.get_loop()).add(self._woken)
        else:
            self.set()

    async def wait(self, timeout_s: float) -> None:
        deadlines = deadlines_of(self._woken.get_loop())
        deadlines.add(self.set, timeout_s)
        try:
            await self._woken
        finally:
            deadlines.alarms.pop(self.set, None)


class AsyncRunner(Runner):
    limit: Limit = Timeout
    signal: Callable[[], Signal] = _LoopSignal

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()  # the loop holds tasks only weakly

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def spawn(self, operation: Operation[None]) -> None:
        self._hold(asyncio.create_task(operation, context=contextvars.Context()))

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        result = function(*args)
        return await result if isawaitable(result) else result

    def shield[T](self, operation: Operation[T]) -> Awaitable[T]:
        return asyncio.shield(self._hold(asyncio.create_task(operation)))

    def wake(self, signals: Sequence[Signal], at_once: int) -> None:
        super().wake(signals[:at_once], at_once)
        if rest := signals[at_once:]:
            asyncio.get_running_loop().call_soon(self.wake, rest, at_once)

    def _hold[T](self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


class ThreadedRunner(AsyncRunner):
    """For async callers of a sync driver: waits on the event loop, and uses the driver in threads.

    The threads are its own, so a commit never queues behind handlers that are waiting for it.
    """

    limit = _Unlimited

    def __init__(self, threads: int) -> None:
        super().__init__()
        self._threads = Threads(threads)

    async def io[T](self, operation: Operation[T]) -> T:
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        woken = loop.create_future()
        values: list[T] = []
        errors: list[BaseException] = []

        def wake() -> None:
            if not woken.done():
                woken.set_result(None)

        def job() -> None:
            try:
                values.append(context.run(run_sync, operation))
            except BaseException as error:
                errors.append(error)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(wake)

        self._threads.run(job)
        cancelled = None
        # A thread cannot be interrupted, and nothing else may use its connection until it is done.
        while not (values or errors):
            try:
                await woken
            except asyncio.CancelledError as error:
                cancelled, woken = error, loop.create_future()
        if cancelled:
            raise cancelled from (errors.pop() if errors else None)
        if errors:
            raise errors.pop()
        return values[0]


SYNC = SyncRunner()
ASYNC = AsyncRunner()
