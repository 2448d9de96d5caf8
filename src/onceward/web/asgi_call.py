"""Holds an ASGI application's answer back until its exchange is settled."""

import asyncio
import sys
from collections.abc import Awaitable, Sequence
from typing import Any

from onceward.core.errors import OncewardError, SetupError
from onceward.core.http import REPLAYED, Exchange, Route, check_replay, stream_refused
from onceward.core.records import Answer, Claim
from onceward.core.store import Store, causes
from onceward.core.transaction import CURRENT
from onceward.core.transient import Transient
from onceward.web.asgi_messages import App, Message, Receive, Scope, Send, decoded, send_answer
from onceward.web.asgi_upload import SMALL_BODY_BYTES, ClientGone, Upload
from onceward.web.late import LateExchange, is_undone

_KEY_HEADER = b"idempotency-key"


class _Unwind(BaseException):
    """Stops an application whose work was rolled back, before it starts its background tasks."""


class ProtectedCall(Transient):
    """One request. A subclass says how its exchange opens, and how the replay hook is asked."""

    _store: Store
    _route: Route
    _scope: Scope
    _receive: Receive
    _send: Send
    exchange: Any = None  # until it is open
    answered: bool = False
    _body: bytes = b""
    _upload: Upload | None = None
    _closed: bool = False
    # The rest are of one pass through the application.
    _body_given: bool = False
    _start: Message | None = None
    _answer_body: bytes | bytearray = b""
    _complete: bool = False
    _unwinding: bool = False
    _refusal: Exception | None = None

    async def _open(self, headers: dict[bytes, bytes]) -> Exchange | LateExchange:
        """`headers` has the first of each name."""
        raise NotImplementedError

    def _ask(self, hook: Any) -> Awaitable[object]:
        raise NotImplementedError

    async def _refused_early(self, refusal: int | Exception) -> None:
        """The application is giving this status or error, and the exchange was not `entered`."""

    def _leave(self) -> None:
        if self._upload:
            self._upload.close()

    async def _read(self, headers: dict[bytes, bytes], caller: str, line: str) -> Claim | None:
        route, scope = self._route, self._scope
        if (length := headers.get(b"content-length", b"")).isdigit():
            route.check_body_size(int(length[:20]))
        message = await self._receive()
        body = message.get("body")
        if (
            body is None
            or message.get("more_body")
            or len(body) > min(SMALL_BODY_BYTES, route.max_body_bytes)
        ):
            self._upload = Upload(self._store, route, line, self._receive)
            body = await self._upload.read(message)
        self._body = body
        keys: Sequence[str]
        if len(headers) == len(scope["headers"]) and _KEY_HEADER in headers:
            keys = (headers[_KEY_HEADER].decode("latin-1"),)
        else:
            keys = [value.decode("latin-1") for name, value in scope["headers"] if name == _KEY_HEADER]
        content_type = headers.get(b"content-type", b"").decode("latin-1")
        request = caller, route.key(keys), scope["method"], scope["path"], scope["query_string"], content_type
        if len(body) > SMALL_BODY_BYTES:  # or its fingerprint would hold the event loop up
            return await asyncio.to_thread(route.claim, *request, body)
        return route.claim(*request, body)

    async def serve(self, app: App) -> None:
        """Send the application's answer or a replay, or raise."""
        scope = self._scope
        scope["headers"] = headers = list(scope["headers"])
        if extensions := scope.get("extensions"):  # a body sent by path, or trailers, could not be recorded
            scope["extensions"] = {k: v for k, v in extensions.items() if not k.startswith("http.response.")}
        try:
            self.exchange = exchange = await self._open(dict(reversed(headers)))
            pristine = dict(scope)
            while (replayed := await exchange.replay()) is None:
                error = None
                outside = CURRENT.set(exchange.transaction)
                try:
                    await app(scope, self._receive_again, self._capture)
                except (Exception, _Unwind, BaseExceptionGroup) as raised:
                    if not self._unwinding and (self.answered or not isinstance(raised, Exception)):
                        raise
                    if isinstance(raised, Exception):
                        error = raised
                        if not (exchange.entered or self._start):
                            await self._refused_early(error)
                finally:
                    CURRENT.reset(outside)
                    link = exchange.transaction.link if exchange.transaction else None
                    if self.answered and link and link.leftovers and (leftovers := link.leftovers()):
                        await self._store.loop_runner.io(leftovers)
                if self.answered or await self._end_pass(error):
                    return
                scope.clear()
                scope.update(pristine)
            await self._replay(replayed)
        except ClientGone:
            pass
        finally:
            try:
                if not self._closed and self.exchange:
                    await self.exchange.close()
            finally:
                self._leave()

    async def _receive_again(self) -> Message:
        if self._body_given:
            return await self._receive()
        self._body_given = True
        return {"type": "http.request", "body": self._body, "more_body": False}

    async def _capture(self, message: Message) -> None:
        if self._unwinding:
            raise _Unwind
        if message["type"] == "http.response.start":
            if not self.exchange.entered:
                await self._refused_early(message["status"])
            self._start = message
            return
        start = self._start
        if start is None or self._complete or message["type"] != "http.response.body":
            return
        try:
            if message.get("more_body") or self._answer_body:
                self._gather(start, message)
            else:
                self._answer_body, self._complete = message.get("body", b""), True
            # An error page comes before its error, which may call for a retry or a problem.
            if self._complete and not (start["status"] >= 500 and sys.exception()):
                self._unwinding = not await self._settle(start) or is_undone(self.exchange, start["status"])
        except Exception as error:
            if self.answered:
                raise
            self._refusal, self._unwinding = error, True
        if self._unwinding:
            raise _Unwind

    def _gather(self, start: Message, message: Message) -> None:
        """Keep one of an answer's several parts."""
        self._answer_body = self._answer_body or bytearray()
        self._answer_body += message.get("body", b"")
        self.exchange.check_answer_size(len(self._answer_body))
        self._complete = not message.get("more_body")
        sized = any(name.lower() == b"content-length" for name, _ in start.get("headers", ()))
        if not (self._complete or sized or start["status"] >= 500):
            raise stream_refused()

    async def _settle(self, start: Message) -> bool:
        """Whether the answer stood, and was sent."""
        scope, status, body = self._scope, start["status"], bytes(self._answer_body)
        # Starlette's router leaves these marks. Its 307 adds or drops a trailing slash.
        unrouted = status in (307, 404) and "router" in scope and "endpoint" not in scope
        answer = Answer(status, decoded(start.get("headers", ())), body)
        if not await self.exchange.settle(answer, handled=not unrouted):
            return False
        await self.exchange.close()
        self._closed = self.answered = True
        await self._send(start)
        await self._send({"type": "http.response.body", "body": body})
        return True

    async def _end_pass(self, error: Exception | None) -> bool:
        """After a pass that sent nothing. False means make another."""
        if self._refusal:
            raise self._refusal
        if not self._unwinding:
            await self._settle_failure(error)
        self._start, self._answer_body = None, b""
        self._body_given = self._complete = self._unwinding = False
        return self.answered

    async def _settle_failure(self, error: Exception | None) -> None:
        start = self._start if self._complete else None
        if error is None and start:
            await self._settle(start)
        elif not await self.exchange.abandon(error):
            if error is None:
                raise SetupError("The application returned without a whole response.")
            if isinstance(error, BaseExceptionGroup):
                error = next((cause for cause in causes(error) if isinstance(cause, OncewardError)), error)
            if start and not isinstance(error, OncewardError):  # the application's own error page
                self.answered = True
                await self._send(start)
                await self._send({"type": "http.response.body", "body": bytes(self._answer_body)})
            raise error

    async def _replay(self, answer: Answer) -> None:
        await self.exchange.close()
        self._closed = True
        if self._route.authorize_replay and REPLAYED in answer.headers:  # else it is a denial
            check_replay(await self._ask(self._route.authorize_replay))
        await send_answer(self._send, answer)
