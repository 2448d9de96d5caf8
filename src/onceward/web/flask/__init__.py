"""Flask: one `Idempotency` for the application, and its decorator under each view's authentication."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Unpack

from flask import Flask, Response, after_this_request, current_app, got_request_exception, request

from onceward.api import Onceward
from onceward.core.errors import OncewardError, ReplayForbidden, SetupError
from onceward.core.http import Effects, RouteOptions, check_replay
from onceward.core.runner import SYNC, run_sync
from onceward.web.decorator import SAFE_METHODS, Binding, Decorator, Handler, Protection, report
from onceward.web.flask.wsgi import PASS, Pass, ProtectedViews, routed
from onceward.web.guarded import HandlerSkipped
from onceward.web.late import LateExchange

__all__ = ["Idempotency"]


class Idempotency(Decorator):
    """`scope` takes no arguments, and gives the authenticated caller's stable id."""

    def __init__(
        self,
        app: Flask | None = None,
        once: Onceward | None = None,
        *,
        scope: Callable[[], Any],
        effects: Effects,
        **defaults: Unpack[RouteOptions],
    ) -> None:
        super().__init__(scope, effects, defaults)
        self._once = once
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask, once: Onceward | None = None) -> None:
        """For an application factory. Each application may have its own `once`."""
        once = once or self._once
        if not isinstance(once, Onceward):
            raise SetupError(
                "Flask needs a sync Onceward. Give it to Idempotency, or to init_app(app, once)."
            )
        if self in (mounted := app.extensions.setdefault("onceward", [])):
            raise SetupError("This application was already given to this Idempotency.")
        mounted.append(self)
        self._check_placement(routed(app))
        if OncewardError not in app.error_handler_spec[None][None]:
            app.register_error_handler(OncewardError, _problem)
        app.register_error_handler(HandlerSkipped, _stand_in)
        got_request_exception.connect(_note_error, app)
        vars(app)["wsgi_app"] = ProtectedViews(self, app, Binding(once._store, SYNC))

    def _wrap(self, protection: Protection) -> Handler:
        scope, handler = _callable_here(self._scope), _callable_here(protection.handler)

        @functools.wraps(protection.handler)
        def view(*args: Any, **values: Any) -> Any:
            this: Pass | None = request.environ.get(PASS)
            if this is not None and this.protection is protection:
                try:
                    run_sync(this.exchange.identify(scope()))
                    this.exchange.enter()
                except HandlerSkipped as skipped:
                    if this.exchange.entered and (hook := protection.options.get("authorize_replay")):
                        _authorize(this.exchange, hook)
                    return _stand_in(skipped)
                after_this_request(this.note_response)
            elif request.method not in SAFE_METHODS:
                raise protection.out_of_reach()
            return handler(*args, **values)

        return view


def _callable_here(function: Handler) -> Handler:
    if not inspect.iscoroutinefunction(function):
        return function
    return lambda *args, **values: current_app.ensure_sync(function)(*args, **values)


def _authorize(exchange: LateExchange, hook: Handler) -> None:
    """It runs in the view's place, where `g` and the session are what the view would have had."""
    verdict = None
    try:
        verdict = current_app.ensure_sync(hook)(request)
    finally:
        try:
            check_replay(verdict)
        except ReplayForbidden as error:
            exchange.deny(error)


def _stand_in(skipped: HandlerSkipped) -> Response:
    """What `after_request` hooks see of a pass whose answer is not sent."""
    return Response(status=request.environ[PASS].exchange.likely_status)


def _problem(error: OncewardError) -> Response:
    _note_error(current_app, error)
    answer = report(error)
    return Response(answer.body, answer.status, list(answer.headers))


def _note_error(app: Flask, exception: Exception, **_: object) -> None:
    if this := request.environ.get(PASS):
        this.error = exception
