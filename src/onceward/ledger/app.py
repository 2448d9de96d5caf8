"""The ASGI application: routing, the deadline, and a problem document for whatever goes wrong."""

import asyncio
import logging
import time
from urllib.parse import unquote_to_bytes

from onceward import Answer, OncewardError, OutcomeUnknown, Unavailable
from onceward.ledger.answers import with_headers
from onceward.ledger.failures import log_failure
from onceward.ledger.problems import MethodNotAllowed, NotFound, RequestTimeout, Unauthorized
from onceward.ledger.request import ClientGone, Message, Receive, Request, Send
from onceward.ledger.routes import ROUTES, Route
from onceward.ledger.service import Service
from onceward.ledger.settings import Settings
from onceward.ledger.tally import Tally
from onceward.web import problem_answer

log = logging.getLogger("onceward")

_OUTAGE_LOG_INTERVAL_S = 10


class App:
    def __init__(self, settings: Settings, tally: Tally | None = None) -> None:
        self._service = Service(settings, tally)
        self._deadline_s = settings.deadline_s
        self._quiet_until_s = 0.0
        self._large: set[Request] = set()
        self._by_path: dict[str, dict[str, Route]] = {}
        self._by_collection: dict[str, dict[str, Route]] = {}  # paths with a parameter
        for route in ROUTES:
            collection, has_parameter, _ = route.path.partition("/{")
            methods = (self._by_collection if has_parameter else self._by_path).setdefault(collection, {})
            methods[route.method] = route
            if route.method == "GET":
                methods["HEAD"] = route

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        try:
            answer = await self._answer(scope, receive)
        except ClientGone:
            return None
        except Exception as error:
            answer = self._problem(error)
        headers = [(name.encode(), value.encode()) for name, value in answer.headers]
        await send({"type": "http.response.start", "status": answer.status, "headers": headers})
        return await send({"type": "http.response.body", "body": answer.body})

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        async with self._service.running():
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})

    async def _answer(self, scope: Message, receive: Receive) -> Answer:
        methods, tail = self._by_path.get(scope["path"]), ""
        if methods is None:
            methods, tail = self._with_parameter(scope["raw_path"])
        route = methods.get(scope["method"])
        if route is None:
            allowed = ", ".join(sorted(methods))
            refusal = MethodNotAllowed(f"This path takes {allowed}.")
            return with_headers(problem_answer(refusal), ("allow", allowed))
        request = Request(scope, receive, tail, self._large)
        try:
            async with asyncio.timeout(self._deadline_s):
                return await route.handler(self._service, request)
        except TimeoutError:
            if request.receiving:
                raise RequestTimeout("The body came too slowly. Nothing changed; send it again.") from None
            if route.method == "GET":
                raise Unavailable("The database took too long. Try again.") from None
            raise OutcomeUnknown(
                "The database took too long, so a change may or may not have taken effect. "
                "Retry under the same key to find out."
            ) from None
        finally:
            self._large.discard(request)

    def _with_parameter(self, raw_path: bytes) -> tuple[dict[str, Route], str]:
        try:
            path = unquote_to_bytes(raw_path).decode()
        except UnicodeError:
            raise NotFound("The path is not percent-encoded UTF-8.") from None
        collection, _, tail = path[1:].partition("/")
        methods = (self._by_collection if tail else self._by_path).get(f"/{collection}")
        if methods is None or "\0" in tail:
            raise NotFound("There is nothing at this path. /openapi.json lists what there is.")
        return methods, tail

    def _problem(self, error: Exception) -> Answer:
        if not isinstance(error, OncewardError) or error.status == 500:
            log_failure("A request failed", error)
            error = OncewardError("The server failed, and has logged why. Retry under the same key.")
        elif error.status == 503 and time.monotonic() >= self._quiet_until_s:
            self._quiet_until_s = time.monotonic() + _OUTAGE_LOG_INTERVAL_S
            log.warning("Answering 503: %s", error)
        answer = problem_answer(error)
        if isinstance(error, Unauthorized):
            return with_headers(answer, ("www-authenticate", 'Bearer realm="onceward"'))
        return answer
