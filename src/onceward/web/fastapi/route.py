"""The part that runs around FastAPI's handling of a protected route."""

import inspect
from collections.abc import Awaitable
from typing import Any

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from onceward.core.errors import InvalidKey, InvalidRequest, MissingKey, OncewardError
from onceward.core.http import DENIALS
from onceward.core.records import Claim
from onceward.web.asgi_call import ProtectedCall
from onceward.web.asgi_messages import App, Receive, Scope, Send, body_once
from onceward.web.callers import CREDENTIAL_HEADERS, line_for
from onceward.web.decorator import SAFE_METHODS, Protection
from onceward.web.fastapi.endpoint import PASS
from onceward.web.fastapi.order import check_order, exit_dependencies_before_the_answer
from onceward.web.fastapi.review import Review
from onceward.web.guarded import Guarded, HandlerSkipped
from onceward.web.late import LateExchange

_CREDENTIALS = tuple(map(str.encode, CREDENTIAL_HEADERS))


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
        if scope["method"] not in self._methods:
            return self._handle(scope, receive, send)
        if not self._order_checked:
            return self._check_order_first(scope, receive, send)
        protection = self._protection
        try:
            mount = scope["app"]._onceward_mounts[protection.decorator]
        except AttributeError, KeyError:
            raise protection.out_of_reach() from None
        guarded = mount.require_binding().guarded(protection)
        return _Call(
            guarded.store,
            guarded.route,
            scope,
            receive,
            send,
            protection=protection,
            guarded=guarded,
            review=self._review,
        ).serve(self._handle)

    async def _check_order_first(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Again, because a server may run no lifespan."""
        await check_order()
        self._order_checked = True
        await self(scope, receive, send)


class _Call(ProtectedCall, kw_only=True):
    """It is the `Pass` in the ASGI scope, for as long as it lasts."""

    protection: Protection
    guarded: Guarded
    review: Review

    def identify(self, caller: object) -> Awaitable[None]:
        exit_dependencies_before_the_answer(self._scope)
        exchange: LateExchange = self.exchange
        return exchange.identify(caller)

    async def _open(self, headers: dict[bytes, bytes]) -> LateExchange:
        line = line_for(*map(headers.get, _CREDENTIALS))
        claim: Claim | OncewardError | None
        try:
            claim = await self._read(headers, "", line)
        except (MissingKey, InvalidKey, InvalidRequest) as error:
            claim = error  # authentication comes first
        self._scope.setdefault("state", {})
        self._scope[PASS] = self
        return LateExchange(self.guarded, claim, line)

    async def _ask(self, hook: Any) -> object:
        verdict = await run_in_threadpool(hook, Request(self._scope, body_once(self._body, self._receive)))
        return await verdict if inspect.isawaitable(verdict) else verdict

    async def _refused_early(self, refusal: int | Exception) -> None:
        if refusal not in DENIALS and not isinstance(refusal, HandlerSkipped):
            await self.review(self.exchange, self._scope, self._body)

    def _leave(self) -> None:
        self._scope.pop(PASS, None)
        super()._leave()
