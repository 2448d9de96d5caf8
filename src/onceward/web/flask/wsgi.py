"""Runs Flask's whole handling of a protected request inside the transaction.

That reaches from `before_request` to teardown, so whichever of them uses or commits the application's
session does so with the key, and an attempt that is made again starts with a fresh `g` and session.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from io import BytesIO
from typing import Any

from flask import Flask, Response, current_app, has_app_context
from werkzeug.exceptions import ClientDisconnected, HTTPException
from werkzeug.http import HTTP_STATUS_CODES
from werkzeug.wsgi import get_content_length, get_input_stream

from onceward.core.errors import InvalidKey, InvalidRequest, MissingKey, OncewardError, SetupError
from onceward.core.http import Route, stream_refused
from onceward.core.keys import split_joined
from onceward.core.records import Answer, Claim
from onceward.core.runner import run_sync
from onceward.core.transaction import CURRENT
from onceward.core.transient import Transient
from onceward.web.callers import CREDENTIAL_HEADERS, line_for
from onceward.web.decorator import SAFE_METHODS, Binding, Decorator, Handler, Protection, protection_of
from onceward.web.late import LateExchange, is_undone

Environ = dict[str, Any]
StartResponse = Callable[..., Any]

PASS = "onceward.pass"
_READ_BYTES = 1 << 16
_CREDENTIALS = tuple("HTTP_" + name.upper().replace("-", "_") for name in CREDENTIAL_HEADERS)


class Pass(Transient):
    """One run of Flask's handling of a protected request. It is kept in the WSGI environment."""

    exchange: LateExchange
    protection: Protection
    error: Exception | None = None  # what was turned into a 500, or into a problem document
    response: Response | None = None
    status_line: str = ""
    headers: list[tuple[str, str]] | None = None
    output: Iterable[bytes] = ()

    def note_response(self, response: Response) -> Response:
        self.response = response
        return response

    def start_response(
        self, status_line: str, headers: list[tuple[str, str]], exc_info: object = None
    ) -> Any:
        self.status_line, self.headers = status_line, headers

    def answer(self) -> Answer:
        body = bytearray()
        for chunk in self.output:
            if chunk and "content-length" not in map(str.lower, dict(self.headers or ())):
                raise stream_refused()
            if body:  # a whole answer is checked as it is recorded
                self.exchange.check_answer_size(len(body) + len(chunk))
            body += chunk
        return Answer(int(self.status_line[:3]), self.headers or [], bytes(body))

    def cancel_follow_up(self) -> None:
        if self.response is not None:
            self.response._on_close.clear()

    def discard(self) -> None:
        self.cancel_follow_up()
        getattr(self.output, "close", _nothing)()


class _Body(list[bytes]):
    """What a WSGI server sends, and then closes."""

    close: Callable[[], object]


def _nothing() -> None:
    pass


def _handlers(app: Flask) -> Iterator[tuple[Any, str, Handler]]:
    """Each rule and method, with the function that would carry the decorator."""
    for rule in app.url_map.iter_rules():
        view = app.view_functions.get(rule.endpoint)
        kind = getattr(view, "view_class", None)
        for method in rule.methods or ("POST", "PUT", "PATCH", "DELETE"):
            layers = view, getattr(kind, "dispatch_request", None), getattr(kind, method.lower(), None)
            yield from ((rule, method, layer) for layer in layers if layer is not None)


def routed(app: Flask) -> Iterator[tuple[Handler, Collection[str]]]:
    return ((handler, [method]) for _, method, handler in _handlers(app))


class ProtectedViews:
    """Takes the place of `app.wsgi_app`."""

    def __init__(self, decorator: Decorator, app: Flask, binding: Binding) -> None:
        self._decorator, self._app, self._binding, self._inner = decorator, app, binding, app.wsgi_app
        self._fixed_endpoints: dict[tuple[str, str], Any] = {}

    @cached_property
    def _views(self) -> tuple[tuple[str, ...], dict[tuple[str, str], Protection]]:
        """How protected paths start, and the protections. Flask allows no new route after a request."""
        self._decorator._check_placement(routed(self._app))
        prefixes: set[str] = set()
        protections: dict[tuple[str, str], Protection] = {}
        for rule, method, handler in _handlers(self._app):
            found = protection_of(handler)
            if found and found.decorator is self._decorator and method not in SAFE_METHODS:
                if protections.setdefault((rule.endpoint, method), found) is not found:
                    raise SetupError(f"{rule.endpoint} has @idempotent twice. Remove one.")
                prefixes.add(rule.rule.partition("<")[0].strip("/").encode().decode("latin-1"))
        return tuple(prefixes), protections

    def __call__(self, environ: Environ, start_response: StartResponse) -> Iterable[bytes]:
        prefixes, protections = self._views
        method = environ["REQUEST_METHOD"].upper()
        if method in SAFE_METHODS or not environ.get("PATH_INFO", "").lstrip("/").startswith(prefixes):
            return self._inner(environ, start_response)
        path = "/" + _decoded(environ.get("PATH_INFO", "")).lstrip("/")
        protection = protections.get((self._endpoint(environ, method, path), method))
        if protection is None:
            return self._inner(environ, start_response)
        try:
            return self._serve(protection, environ, path, start_response)
        except Exception as error:
            environ.pop(PASS, None)
            return self._render(error, environ)(environ, start_response)

    def _endpoint(self, environ: Environ, method: str, path: str) -> Any:
        app, target = self._app, (method, path)
        if target in self._fixed_endpoints:
            return self._fixed_endpoints[target]
        try:
            urls: Any = app.create_url_adapter(
                app.request_class(environ, populate_request=False, shallow=True)
            )
            rule, _ = urls.match(return_rule=True)
        except HTTPException:
            return None
        if not (rule.arguments or app.url_map.host_matching or app.subdomain_matching):
            self._fixed_endpoints[target] = rule.endpoint
        return rule.endpoint

    def _serve(
        self, protection: Protection, environ: Environ, path: str, start_response: StartResponse
    ) -> Iterable[bytes]:
        guarded = self._binding.guarded(protection)
        body = _read_body(environ, guarded.route)
        line = line_for(*map(environ.get, _CREDENTIALS))
        exchange = LateExchange(guarded, _claim(environ, path, guarded.route, body), line)
        if has_app_context():
            _end_outer_session(self._app)
        pristine = dict(environ)
        try:
            while (replayed := run_sync(exchange.replay())) is None:
                if PASS in environ:
                    environ.clear()
                    environ.update(pristine)
                environ[PASS] = this = Pass(exchange, protection)
                environ["wsgi.input"] = BytesIO(body)
                if answer := self._make_pass(this, environ):
                    if is_undone(exchange, answer.status):
                        this.cancel_follow_up()
                    start_response(this.status_line, this.headers)
                    output = _Body((answer.body,))
                    output.close = getattr(this.output, "close", _nothing)
                    return output
        finally:
            run_sync(exchange.close())
        reason = HTTP_STATUS_CODES.get(replayed.status, "UNKNOWN").upper()
        start_response(f"{replayed.status} {reason}", list(replayed.headers))
        return [replayed.body]

    def _make_pass(self, this: Pass, environ: Environ) -> Answer | None:
        """The answer to send, or None to start again."""
        exchange, stands = this.exchange, False
        try:
            try:
                answer = self._run_flask(this, environ)
            except Exception as error:
                if run_sync(exchange.abandon(error)):
                    return None
                raise
            if this.error is None:
                stands = run_sync(exchange.settle(answer))
            else:
                stands = not run_sync(exchange.abandon(this.error))
            return answer if stands else None
        finally:
            if not stands:
                this.discard()

    def _run_flask(self, this: Pass, environ: Environ) -> Answer:
        outside = CURRENT.set(this.exchange.transaction)
        try:
            this.output = self._inner(environ, this.start_response)
            return this.answer()
        finally:
            CURRENT.reset(outside)

    def _render(self, error: Exception, environ: Environ) -> Response:
        """Through the application's error handlers and `after_request`, which may add CORS headers."""
        app = self._app
        with app.request_context(environ):
            try:
                return app.finalize_request(app.handle_user_exception(error), from_error_handler=True)
            except Exception as unhandled:
                return app.handle_exception(unhandled)


def _end_outer_session(app: Flask) -> None:
    """A test that keeps an application context open shares its `db.session`, which may hold a connection."""
    if current_app == app and (db := app.extensions.get("sqlalchemy")):
        db.session.commit()


def _read_body(environ: Environ, route: Route) -> bytes:
    declared = get_content_length(environ) or 0
    route.check_body_size(declared)
    stream, body = get_input_stream(environ), bytearray()
    while chunk := stream.read(_READ_BYTES):
        body += chunk
        route.check_body_size(len(body))
    if len(body) < declared:
        raise ClientDisconnected
    return bytes(body)


def _decoded(path: str) -> str:
    """As Flask's request has it, which costs too much to make twice."""
    return path.encode("latin-1").decode(errors="replace")


def _claim(environ: Environ, path: str, route: Route, body: bytes) -> Claim | OncewardError | None:
    try:
        key = route.key(split_joined(environ.get("HTTP_IDEMPOTENCY_KEY")))
        path = _decoded(environ.get("SCRIPT_NAME", "")).rstrip("/") + path
        query, content_type = (
            environ.get("QUERY_STRING", "").encode("latin-1"),
            environ.get("CONTENT_TYPE", ""),
        )
        return route.claim("", key, environ["REQUEST_METHOD"], path, query, content_type, body)
    except (MissingKey, InvalidKey, InvalidRequest) as error:
        return error  # authentication comes first
