"""The three trials, written once for sync and async test clients."""

import asyncio
import contextvars
import sys
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar

from onceward.core.runner import ASYNC, SYNC, Runner, blocking
from onceward.testing.faults import Faults

# A copy may be queued behind the first request, on SQLite or a pool of one, and then cannot end before it.
_COPY_PATIENCE_S = 1.0
_QUOTED_BYTES = 300


class _Trials:
    _runner: ClassVar[Runner]

    def __init__(self, send: Callable[[str], Any], effects: Callable[[], Any]) -> None:
        """`send(key)` makes the request with that Idempotency-Key, and gives the test client's response.

        `effects()` counts something that each successful request adds exactly one of.
        """
        self._send, self._effects = send, effects

    def _start(self, key: str, this_thread: bool) -> Future[Any]:
        raise NotImplementedError

    async def _result(self, copy: Future[Any]) -> Any:
        raise NotImplementedError

    async def _count(self) -> int:
        count = await self._runner.call(self._effects)
        if not isinstance(count, int):
            raise TypeError(f"effects() must give a count of rows or calls, not {type(count).__name__}.")
        return count

    async def _succeed(self, key: str, what: str) -> Any:
        response = await self._runner.call(self._send, key)
        _require(response.status_code < 400, f"{what} must succeed, and got {_describe(response)}.")
        return response

    async def _expect(self, before: int, allowed: tuple[int, ...], what: str, advice: str = "") -> None:
        added = await self._count() - before
        expected = " or ".join(map(str, allowed))
        _require(added in allowed, f"{what} left {added} effects, not {expected}. {advice}".strip())

    async def _lost_answer(self) -> None:
        key, before = str(uuid.uuid4()), await self._count()
        first = await self._succeed(key, "The request")
        await self._expect(before, (1,), "One request", "effects() must count what it adds one of.")
        retry = await self._runner.call(self._send, key)
        await self._expect(before, (1,), "A request and its retry", _UNPROTECTED)
        _require_same(first, retry, "The retry")

    async def _race(self) -> None:
        key, before = str(uuid.uuid4()), await self._count()
        copies: list[Future[Any]] = []

        async def send_copy(runner: Runner, this_thread: bool) -> None:
            answered = runner.signal()
            copies.append(self._start(key, this_thread))
            copies[0].add_done_callback(lambda _: answered.set())
            await answered.wait(_COPY_PATIENCE_S)

        faults = Faults(key, pause=send_copy)
        with faults.applied():
            try:
                first = await self._succeed(key, "The request")
            finally:
                answers = [await self._result(copy) for copy in copies]
        _require(faults.held, _NEVER_CLAIMED)
        await self._expect(before, (1,), "Two copies at once", _UNPROTECTED)
        if "Retry-After" not in answers[0].headers:
            _require_same(first, answers[0], "The copy")
        _require_same(first, await self._runner.call(self._send, key), "The copy's retry")
        await self._expect(before, (1,), "Two copies and a retry", _UNPROTECTED)

    async def _crash(self) -> None:
        key, before = str(uuid.uuid4()), await self._count()
        faults = Faults(key, crash=True)
        with faults.applied():
            crashed = await self._runner.call(self._send, key)
        _require(faults.held, f"{_NEVER_CLAIMED} It got {_describe(crashed)}.")
        if faults.external:  # the retry is refused, or resumes its steps
            await self._runner.call(self._send, key)
            await self._expect(before, (1,), "A crash and its retry")
            return
        await self._expect(before, (0,), "A crash before the commit", _OUTSIDE)
        await self._succeed(key, "The retry after a crash")
        await self._expect(before, (1,), "A crash and its retry")


class AsyncEndpoint(_Trials):
    """An endpoint behind an async test client. `send` and `effects` may be async."""

    _runner = ASYNC

    async def assert_survives_lost_answer(self) -> None:
        """A retry adds no effect, and gets the first answer."""
        await self._lost_answer()

    async def assert_survives_race(self) -> None:
        """A copy that arrives while the first request holds the key adds no effect."""
        self._loop = asyncio.get_running_loop()
        await self._race()

    async def assert_survives_crash(self) -> None:
        """A request that ends after its handler and before its record, and a retry, leave one effect."""
        await self._crash()

    def _start(self, key: str, this_thread: bool) -> Future[Any]:
        if this_thread:
            raise TypeError(
                "Under Django's TestCase, race with Endpoint and self.client, even an async view."
            )
        sending = ASYNC.call(self._send, key)
        return contextvars.Context().run(asyncio.run_coroutine_threadsafe, sending, self._loop)

    async def _result(self, copy: Future[Any]) -> Any:
        return await asyncio.wrap_future(copy)


class Endpoint(_Trials):
    """An endpoint behind a sync test client, such as Django's, Flask's or Starlette's."""

    _runner = SYNC

    assert_survives_lost_answer = blocking(AsyncEndpoint.assert_survives_lost_answer)
    assert_survives_race = blocking(_Trials._race)
    assert_survives_crash = blocking(AsyncEndpoint.assert_survives_crash)

    def _start(self, key: str, this_thread: bool) -> Future[Any]:
        if this_thread:
            answered: Future[Any] = Future()
            answered.set_result(self._send(key))
            return answered
        thread = ThreadPoolExecutor(1)
        copy = thread.submit(contextvars.Context().run, self._send_and_close, key)
        thread.shutdown(wait=False)
        return copy

    def _send_and_close(self, key: str) -> Any:
        try:
            return self._send(key)
        finally:
            # Django's test client leaves this thread's connections open, so its database cannot be dropped.
            if django := sys.modules.get("django.db"):
                for connection in django.connections.all(initialized_only=True):
                    connection.close()

    async def _result(self, copy: Future[Any]) -> Any:
        return copy.result()


_UNPROTECTED = "The endpoint is unprotected, or has an effect outside the protected handler."
_OUTSIDE = (
    "A rollback does not undo this effect, so a retry would repeat it. Make it an outbox event or a step, "
    'or protect the route with effects="external".'
)
_NEVER_CLAIMED = (
    "The request never claimed its key. The endpoint is unprotected or in another process, "
    "or send() does not put its argument in the Idempotency-Key header."
)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _require_same(first: Any, again: Any, what: str) -> None:
    same = (first.status_code, _body(first)) == (again.status_code, _body(again))
    _require(same, f"{what} got {_describe(again)}, and the first request got {_describe(first)}.")


def _body(response: Any) -> bytes:
    return bytes(response.content if hasattr(response, "content") else response.data)  # Flask's has data


def _describe(response: Any) -> str:
    return f"{response.status_code} {_body(response)[:_QUOTED_BYTES]!r}"
