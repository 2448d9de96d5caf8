"""FastAPI: one `Idempotency` for the application, and its decorator under each route's own."""

import math
from collections.abc import Awaitable, Iterator, Sequence
from inspect import markcoroutinefunction
from typing import Any, Unpack

from anyio.to_thread import current_default_thread_limiter
from fastapi import FastAPI, Request, Response, routing
from starlette.routing import BaseRoute

from onceward.api import AsyncOnceward, Onceward
from onceward.core.errors import OncewardError, SetupError
from onceward.core.http import Effects, RouteOptions
from onceward.core.runner import SYNC
from onceward.core.store import Store
from onceward.web.asgi_lifespan import check_tables, checked_lifespan
from onceward.web.asgi_messages import App, Receive, Scope, Send
from onceward.web.decorator import Binding, Decorator, Handler, Protection, protection_of, report
from onceward.web.fastapi.endpoint import PASS, protect_endpoint, scope_dependency
from onceward.web.fastapi.openapi import document
from onceward.web.fastapi.order import check_order
from onceward.web.fastapi.route import ProtectedRoute
from onceward.web.fastapi.shortcut import take_shortcut

__all__ = ["Idempotency"]


class Idempotency(Decorator):
    """`scope` is a dependency that authenticates the caller, and gives its stable id."""

    def __init__(
        self,
        app: FastAPI | None = None,
        once: AsyncOnceward | Onceward | None = None,
        *,
        scope: Handler,
        effects: Effects,
        **defaults: Unpack[RouteOptions],
    ) -> None:
        super().__init__(scope, effects, defaults)
        self._once, self._dependency = once, scope_dependency(scope)
        if app is not None:
            self.init_app(app)

    def init_app(self, app: FastAPI, once: AsyncOnceward | Onceward | None = None) -> None:
        """For an application made later than its routers. Call it again in a lifespan that makes `once`."""
        mounts = vars(app).setdefault("_onceward_mounts", {})
        if self not in mounts:
            if app.middleware_stack is not None:
                raise SetupError("Give the application to Idempotency before it starts.")
            mounts[self] = _Mount(self, app)
        if once := once or self._once:
            mounts[self].binding = Binding(once._store, once._store.loop_runner)

    def _wrap(self, protection: Protection) -> Handler:
        return protect_endpoint(protection, self._dependency)


class _Mount:
    """An `Idempotency` on one application."""

    def __init__(self, decorator: Idempotency, app: FastAPI) -> None:
        self._decorator, self._app = decorator, app
        self.binding: Binding | None = None
        self._installed = False
        self._equip(app)
        app.add_middleware(self._middleware)

    def _equip(self, app: FastAPI) -> None:
        app.exception_handlers.setdefault(OncewardError, _problem)
        vars(app).setdefault("_onceward_mounts", {}).setdefault(self._decorator, self)
        generate = app.openapi
        if getattr(generate, "decorator", None) is self._decorator:
            return

        def openapi() -> dict[str, Any]:
            schema = generate()
            for route, protection in self._protected(_routes(app.routes)):
                document(schema, route.path_format, route.methods, protection.options)
            return schema

        vars(openapi)["decorator"] = self._decorator
        vars(app)["openapi"] = openapi

    def _middleware(self, app: App) -> App:
        # Other middleware takes anything but a coroutine function for an ASGI 2 application.
        @markcoroutinefunction
        def start_first(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            if scope["type"] == "lifespan":
                return checked_lifespan(app, self._start, scope, receive, send)
            if not self._installed:  # the server, or a test client, ran no lifespan
                self._install()
            return app(scope, receive, send)

        return start_first

    async def _start(self) -> None:
        self._install()
        await check_order()
        await check_tables(self.require_binding().store)

    def require_binding(self) -> Binding:
        if self.binding is None:
            raise SetupError("Idempotency has no database. Give it `once`, or call init_app(app, once).")
        return self.binding

    def _install(self) -> None:
        self._equip(self._app)  # it may have replaced its `openapi` since
        routes = list(self._with_mounted(self._app.routes))
        self._decorator._check_placement(
            (route.endpoint, route.methods or ())
            for route in routes
            if getattr(route, "endpoint", None) and hasattr(route, "methods")
        )
        for route, protection in self._protected(routes):
            original = getattr(route, "original_route", route)
            if not isinstance(original, routing.APIRoute):
                raise SetupError(f"{protection.name} is not on one of FastAPI's own HTTP routes.")
            if not isinstance(original.handle, ProtectedRoute):
                vars(original)["handle"] = ProtectedRoute(original.handle, protection)
            vars(original)["handle"].include(route)
            take_shortcut(route.dependant, protection)
        if self.binding and self.binding.store.runner is SYNC:
            _leave_threads_free(self.binding.store)
        self._installed = True

    def _with_mounted(self, routes: Sequence[BaseRoute]) -> Iterator[Any]:
        for route in _routes(routes):
            yield route
            if inner := getattr(route, "routes", None):
                if isinstance(route.app, FastAPI):
                    self._equip(route.app)
                yield from self._with_mounted(inner)

    def _protected(self, routes: Sequence[Any]) -> Iterator[tuple[Any, Protection]]:
        for route in routes:
            protection = protection_of(getattr(route, "endpoint", None))
            if protection and protection.decorator is self._decorator:
                yield route, protection


def _leave_threads_free(store: Store) -> None:
    """A request keeps its locks from one thread to the next, so those waiting for them must leave it one."""
    threads = current_default_thread_limiter().total_tokens
    if math.isfinite(threads):
        store.write_gate.narrow(max(int(threads) // 2, 1))


def _routes(routes: Sequence[BaseRoute]) -> list[Any]:
    """Each route as it is served. Versions without this function copy an included router's routes."""
    return list(getattr(routing, "iter_route_contexts", iter)(routes))


async def _problem(request: Request, error: OncewardError) -> Response:
    if PASS in request.scope:
        raise error  # it comes back here once the protected route has rolled back
    answer = report(error)
    return Response(answer.body, answer.status, dict(answer.headers))
