"""What happens when something refuses a request before its endpoint is reached.

FastAPI stops at the first dependency that raises, or before any if the body is malformed. But a completed
key outranks such a refusal, and a 401 or 403 outranks the key. So dependencies get a turn one by one: the
scope's, if it has not had one, and then, only if the key is completed, all the others.
"""

from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import Request
from fastapi.dependencies.models import Dependant
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from onceward.core.errors import ReplayForbidden
from onceward.core.http import DENIALS
from onceward.core.records import Answer
from onceward.web.asgi_messages import App, Message, Scope, body_once, decoded
from onceward.web.fastapi.endpoint import PARAMETER
from onceward.web.late import Key, LateExchange

_HANDLERS = "starlette.exception_handlers"


class Review:
    def __init__(self) -> None:
        self._inclusions: dict[tuple[int, str], Any] = {}
        self._alone: dict[int, tuple[Dependant, App]] = {}

    def include(self, served: Any) -> None:
        self._inclusions[id(served.dependency_overrides_provider), served.path] = served

    async def __call__(self, exchange: LateExchange, scope: Scope, body: bytes) -> None:
        if not exchange.has_key:
            return
        served = self._served(scope)
        dependencies = served.dependant.dependencies
        if exchange.key is Key.UNKNOWN:
            (ours,) = (each for each in dependencies if each.name == PARAMETER)
            await self._run(served, ours, scope, body)
        if exchange.key is Key.DECIDED:
            for each in dependencies:
                if denial := await self._run(served, each, scope, body):
                    exchange.deny(denial)
                    return

    def _served(self, scope: Scope) -> Any:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        return max(
            self._inclusions.values(),
            key=lambda each: (
                bool(each.path_regex.match(path)),
                each.dependency_overrides_provider is scope["app"],
            ),
        )

    async def _run(
        self, served: Any, dependency: Dependant, scope: Scope, body: bytes
    ) -> Answer | ReplayForbidden | None:
        """Gives the denial that `dependency` alone leads to, if any."""
        if id(dependency) not in self._alone:
            route = APIRoute(
                "/", _nothing, dependency_overrides_provider=served.dependency_overrides_provider
            )
            route.dependant.dependencies.append(dependency)
            self._alone[id(dependency)] = dependency, route.app
        sent: list[Message] = []
        unfit: list[Any] = []
        by_class, by_status = scope[_HANDLERS]
        handlers = {**by_class, RequestValidationError: partial(_note, unfit)}, by_status
        with suppress(Exception):  # no other failure is a denial
            await self._alone[id(dependency)][1](
                {**scope, _HANDLERS: handlers}, body_once(body, _gone), partial(_keep, sent)
            )
        # A credential that is declared as a plain header is refused with 422 when it is missing.
        if any(error["loc"][0] in ("header", "cookie") for error in unfit):
            return ReplayForbidden("This retry lacks a header or cookie that the route requires. Send it.")
        if not sent or sent[0]["status"] not in DENIALS:
            return None
        headers = decoded(sent[0]["headers"])
        return Answer(sent[0]["status"], headers, b"".join(each.get("body", b"") for each in sent))


class _Passed(Exception):
    """Exits the dependency as a failure would, so that it commits nothing and starts no background task."""


async def _nothing() -> None:
    raise _Passed


async def _note(unfit: list[Any], request: Request, error: RequestValidationError) -> None:
    unfit += error.errors()


async def _keep(sent: list[Message], message: Message) -> None:
    sent.append(message)


async def _gone() -> Message:
    return {"type": "http.disconnect"}
