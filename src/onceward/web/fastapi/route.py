"""The part that runs around FastAPI's handling of a protected route."""

import inspect
from collections.abc import Awaitable
from functools import partial
from typing import Any

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from onceward.core.errors import InvalidKey, InvalidRequest, MissingKey, OncewardError
from onceward.core.http import DENIALS, REPLAYED, check_replay
from onceward.core.records import Claim
from onceward.web.asgi_call import (
    App,
    ClientGone,
    Message,
    ProtectedCall,
    Receive,
    Scope,
    Send,
    body_once,
    send_answer,
)
from onceward.web.callers import line_for
from onceward.web.decorator import SAFE_METHODS, Protection
from onceward.web.fastapi.endpoint import PASS, Pass
from onceward.web.fastapi.order import check_order
from onceward.web.fastapi.review import Review
from onceward.web.late import Guarded, HandlerSkipped, LateExchange

_CREDENTIALS = (b"authorization", b"cookie", b"x-api-key")


class ProtectedRoute:
    """Takes the place of an `APIRoute`'s `handle`. Its errors go to the application's exception handlers."""

    def __init__(self, handle: App, protection: Protection) -> None:
        self._handle, self._protection = handle, protection
        self._methods: set[str] = set()
        self._review = Review()
        self._order_checked = False

    def include(self, served: Any) -> None:
        """`served` is the route with what one inclusion of its router added."""
        self._methods |= served.methods - SAFE_METHODS
        self._review.include(served)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return (self._serve if scope["method"] in self._methods else self._handle)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._order_checked:  # again, because a server may run no lifespan
            await check_order()
            self._order_checked = True
        guarded = self._guarded(scope)
        scope.setdefault("state", {})
        call = ProtectedCall(guarded.store, guarded.route, scope, receive, send)
        line = line_for(*map(call.headers.get, _CREDENTIALS))
        claim: Claim | OncewardError | None
        try:
            try:
                claim = await call.read("", line)
            except ClientGone:
                return
            except (MissingKey, InvalidKey, InvalidRequest) as error:
                claim = error  # authentication comes first
            exchange = LateExchange(guarded, claim, line)
            if answer := await call.run(partial(self._make_pass, exchange, call.body), exchange):
                if (hook := guarded.route.authorize_replay) and REPLAYED in answer.headers:
                    verdict = await run_in_threadpool(hook, Request(scope, body_once(call.body, receive)))
                    check_replay(await verdict if inspect.isawaitable(verdict) else verdict)
                await send_answer(send, answer)
        finally:
            call.close()

    def _guarded(self, scope: Scope) -> Guarded:
        mount = vars(scope["app"]).get("_onceward_mounts", {}).get(self._protection.decorator)
        if mount is None:
            raise self._protection.out_of_reach()
        guarded: Guarded = mount.require_binding().guarded(self._protection)
        return guarded

    async def _make_pass(
        self, exchange: LateExchange, body: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        scope[PASS] = Pass(exchange, self._protection)
        answering = False

        async def send_checked(message: Message) -> None:
            nonlocal answering
            if message["type"] == "http.response.start":
                answering = True
                if not exchange.entered and message["status"] not in DENIALS:
                    await self._review(exchange, scope, body)
            await send(message)

        try:
            await self._handle(scope, receive, send_checked)
        except Exception as error:
            if not (answering or exchange.entered or isinstance(error, HandlerSkipped)):
                await self._review(exchange, scope, body)
            raise
        finally:
            del scope[PASS]
