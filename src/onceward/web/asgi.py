"""Middleware for any ASGI application. Place it inside the authentication."""

from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any, Unpack

from onceward.api import AsyncOnceward, Onceward
from onceward.core.errors import OncewardError, SetupError
from onceward.core.http import Effects, Exchange, Route, RouteOptions
from onceward.core.keys import check_name
from onceward.core.runner import ASYNC
from onceward.web.asgi_call import ProtectedCall
from onceward.web.asgi_lifespan import check_tables, checked_lifespan
from onceward.web.asgi_messages import App, Receive, Scope, Send, send_answer
from onceward.web.decorator import report
from onceward.web.exchanges import open_exchange

__all__ = ["IdempotencyMiddleware"]


class IdempotencyMiddleware:
    """`scope` gets the ASGI scope and gives the caller's stable id. `only` gets it and chooses requests."""

    def __init__(
        self,
        app: App,
        *,
        once: AsyncOnceward | Onceward,
        scope: Callable[[Scope], Any],
        effects: Effects,
        methods: Collection[str] = ("POST", "PATCH"),
        only: Callable[[Scope], bool] | None = None,
        **options: Unpack[RouteOptions],
    ) -> None:
        if not callable(scope):
            raise SetupError("scope= must be a function from the ASGI scope to the caller's stable id.")
        if isinstance(methods, str):
            raise SetupError('methods= must be a list, such as ["POST"].')
        self.app = app
        self._store, self._caller, self._only = once._store, scope, only
        self._methods = frozenset(method.upper() for method in methods)
        self._route = Route.of(self._store.settings, effects, **options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (
            scope["type"] != "http"
            or scope["method"] not in self._methods
            or (self._only and not self._only(scope))
        ):
            if scope["type"] == "lifespan":
                return await checked_lifespan(
                    self.app, partial(check_tables, self._store), scope, receive, send
                )
            return await self.app(scope, receive, send)
        call = _Call(self._store, self._route, scope, receive, send, caller=self._caller)
        try:
            return await call.serve(self.app)
        except OncewardError as error:
            if call.answered:
                raise
            await send_answer(send, report(error))


class _Call(ProtectedCall, kw_only=True):
    caller: Callable[[Scope], Any]

    async def _open(self, headers: dict[bytes, bytes]) -> Exchange:
        caller = check_name("scope", await ASYNC.call(self.caller, self._scope))
        claim = await self._read(headers, caller, caller)
        return open_exchange(self._store, self._store.loop_runner, self._route, caller, claim)

    def _ask(self, hook: Any) -> Awaitable[object]:
        return ASYNC.call(hook, self._scope)
