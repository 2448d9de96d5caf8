"""Holds an ASGI application's answer back until its exchange is settled."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from onceward.core.errors import OncewardError, SetupError, Unavailable
from onceward.core.http import Exchange, Route, stream_refused
from onceward.core.records import Answer, Claim
from onceward.core.runner import ASYNC, Operation
from onceward.core.store import Store, causes
from onceward.core.transaction import CURRENT, Transaction
from onceward.web.late import LateExchange, is_undone

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

_KEY_HEADER = b"idempotency-key"
_FINGERPRINT_ON_LOOP_BYTES = 32 << 10
# The queues bound how many of these wait, and a server buffers as much for any connection.
_SMALL_BODY_BYTES = 32 << 10
_SILENT_UPLOAD_S = 60


class ClientGone(Exception):
    """The client left before its request was whole."""


class _Unwind(BaseException):
    """Stops an application whose work was rolled back, before it starts its background tasks."""


class ProtectedCall:
    """Runs an ASGI application inside an exchange, and holds its answer back until that is settled."""

    def __init__(self, store: Store, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        self._store, self._route, self._scope, self._receive, self._send = store, route, scope, receive, send
        self.body = b""
        self.answered = self._closed = False
        self._held_bytes = 0
        scope["headers"] = list(scope["headers"])
        self.headers: dict[bytes, bytes] = dict(reversed(scope["headers"]))  # the first of each name

    async def read(self, caller: str, line: str) -> Claim | None:
        """Equal `line`s share an allowance for large bodies. Always `close` afterwards."""
        self._line = line
        route, scope = self._route, self._scope
        every, first = scope["headers"], self.headers
        content_type = first.get(b"content-type", b"").decode("latin-1")
        if len(first) == len(every) and _KEY_HEADER in first:
            keys = [first[_KEY_HEADER].decode("latin-1")]
        else:
            keys = [value.decode("latin-1") for name, value in every if name == _KEY_HEADER]
        if (length := first.get(b"content-length", b"")).isdigit():
            route.check_body_size(int(length[:20]))
        self.body = body = await self._read_body()
        request = caller, route.key(keys), scope["method"], scope["path"], scope["query_string"], content_type
        if len(body) > _FINGERPRINT_ON_LOOP_BYTES:
            return await asyncio.to_thread(route.claim, *request, body)
        return route.claim(*request, body)

    async def _read_body(self) -> bytes:
        chunks, size_bytes = [], 0
        while True:
            message = await (self._receive_soon() if self._held_bytes else self._receive())
            if message["type"] != "http.request":
                raise ClientGone
            chunks.append(message.get("body", b""))
            size_bytes += len(chunks[-1])
            self._route.check_body_size(size_bytes)
            if size_bytes > _SMALL_BODY_BYTES:
                self._hold(size_bytes)
            if not message.get("more_body", False):
                return b"".join(chunks)

    async def _receive_soon(self) -> Message:
        """A client that vanished in mid-upload must not keep its allowance."""
        try:
            with ASYNC.limit(_SILENT_UPLOAD_S):
                return await self._receive()
        except TimeoutError:
            raise Unavailable("The body stopped coming. Nothing changed; send it again.") from None

    def _hold(self, size_bytes: int) -> None:
        try:
            self._store.bodies.grow(self._line, self._held_bytes, size_bytes)
        except Unavailable:
            self._store.counts["overloads"] += 1
            raise
        self._held_bytes = size_bytes

    def close(self) -> None:
        if self._held_bytes:
            self._store.bodies.release(self._line, self._held_bytes)
            self._held_bytes = 0

    async def run(self, app: App, exchange: Exchange | LateExchange) -> Answer | None:
        """Gives the answer to replay, or None when the application's own was sent."""
        scope = self._scope
        if extensions := scope.get("extensions"):  # a body sent by path, or trailers, could not be recorded
            scope["extensions"] = {k: v for k, v in extensions.items() if not k.startswith("http.response.")}
        pristine = dict(scope)
        try:
            while (replayed := await exchange.replay()) is None:
                await self._attempt(app, exchange)
                if self.answered:
                    return None
                scope.clear()
                scope.update(pristine)
            return replayed
        finally:
            if not self._closed:
                await exchange.holder.close()

    async def _attempt(self, app: App, exchange: Exchange | LateExchange) -> None:
        self._exchange = exchange
        self._start: Message | None = None
        self._chunks: list[bytes] = []
        self._size_bytes = 0
        self._complete = self._unwinding = False
        self._refusal: Exception | None = None
        error: Exception | None = None
        outside = CURRENT.set(exchange.holder.transaction)
        try:
            await app(self._scope, body_once(self.body, self._receive), self._capture)
        except (Exception, _Unwind, BaseExceptionGroup) as raised:
            if not self._unwinding and (self.answered or not isinstance(raised, Exception)):
                raise
            error = raised if isinstance(raised, Exception) else None
        finally:
            CURRENT.reset(outside)
            if self.answered and (leftovers := _leftovers(exchange.holder.transaction)):
                await self._store.loop_runner.io(leftovers)
        if self._refusal:
            raise self._refusal
        if not (self.answered or self._unwinding):
            await self._settle_failure(error)

    async def _settle_failure(self, error: Exception | None) -> None:
        if error is None and self._start and self._complete:
            await self._settle(self._start)
        elif not await self._exchange.holder.abandon(error):
            if error is None:
                raise SetupError("The application returned without a whole response.")
            if isinstance(error, BaseExceptionGroup):
                error = next((cause for cause in causes(error) if isinstance(cause, OncewardError)), error)
            if self._complete and not isinstance(error, OncewardError):
                await self._deliver()  # the application's own error page
            raise error

    async def _capture(self, message: Message) -> None:
        if self._unwinding:
            raise _Unwind
        try:
            if message["type"] == "http.response.start":
                self._start = message
            elif self._start and self._completes(self._start, message):
                await self._settle(self._start)
                self._unwinding = not self.answered or is_undone(self._exchange, self._start["status"])
        except Exception as error:
            if self.answered:
                raise
            self._refusal, self._unwinding = error, True
        if self._unwinding:
            raise _Unwind

    def _completes(self, start: Message, message: Message) -> bool:
        """Keep a part of the body, and say whether the answer can now be settled."""
        if message["type"] != "http.response.body" or self._complete:
            return False
        self._chunks.append(chunk := message.get("body", b""))
        self._size_bytes += len(chunk)
        self._complete = not message.get("more_body", False)
        self._exchange.check_answer_size(self._size_bytes)
        if start["status"] >= 500 and (sys.exception() or not self._complete):
            return False  # an error page comes before its error, which may call for a retry or a problem
        if self._complete or any(name.lower() == b"content-length" for name, _ in start.get("headers", ())):
            return self._complete
        raise stream_refused()

    async def _settle(self, start: Message) -> None:
        headers = [
            (name.decode("latin-1"), value.decode("latin-1")) for name, value in start.get("headers", ())
        ]
        self._chunks = [b"".join(self._chunks)]
        # Starlette's router leaves these marks. Its 307 adds or drops a trailing slash.
        scope, status = self._scope, start["status"]
        unrouted = "router" in scope and "endpoint" not in scope and status in (307, 404)
        answer = Answer(status, headers, self._chunks[0])
        if await self._exchange.settle(answer, handled=not unrouted):
            await self._exchange.holder.close()
            self._closed = True
            await self._deliver()

    async def _deliver(self) -> None:
        assert self._start is not None
        self.answered = True
        await self._send(self._start)
        await self._send({"type": "http.response.body", "body": b"".join(self._chunks)})


def _leftovers(transaction: Transaction | None) -> Operation[None] | None:
    return transaction.link.leftovers() if transaction and transaction.link else None


async def send_answer(send: Send, answer: Answer) -> None:
    headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in answer.headers]
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
    await send({"type": "http.response.body", "body": answer.body})


def body_once(body: bytes, afterwards: Receive) -> Receive:
    pending = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive() -> Message:
        return pending.pop() if pending else await afterwards()

    return receive
