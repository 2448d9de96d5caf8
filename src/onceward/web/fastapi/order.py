"""Makes dependencies exit before the answer, and proves that this version of FastAPI lets it.

FastAPI exits them after the answer, when `yield session; session.commit()` would be too late for the key.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from typing import Any

from fastapi import Depends, Request
from fastapi.routing import APIRoute

from onceward.core.errors import SetupError
from onceward.web.asgi_messages import Message, Scope


def exit_dependencies_before_the_answer(scope: Scope) -> None:
    """The stack that would exit after it goes to the bottom of the one that exits before."""
    is_sync = False
    scope["fastapi_function_astack"]._exit_callbacks.appendleft(
        (is_sync, scope["fastapi_inner_astack"].__aexit__)
    )


async def check_order() -> None:
    """Try it on a route of our own."""
    events: list[str] = []

    def session() -> Any:
        async def dependency() -> AsyncIterator[None]:
            yield
            events.append("exit")

        return Depends(dependency)

    async def reorder(request: Request) -> None:
        exit_dependencies_before_the_answer(request.scope)

    async def endpoint() -> None:
        pass

    async def receive() -> Message:
        return {"type": "http.request"}

    async def send(message: Message) -> None:
        events.append(message["type"])

    around = [session(), Depends(reorder), session()]
    scope = {"type": "http", "method": "POST", "path": "/", "query_string": b"", "headers": []}
    with suppress(Exception):  # whatever goes wrong, the events show it
        route = APIRoute("/", endpoint, dependencies=around)
        await route.app({**scope, "fastapi_middleware_astack": AsyncExitStack()}, receive, send)
    if events[:3] != ["exit", "exit", "http.response.start"]:
        raise SetupError(
            "This version of FastAPI answers before its dependencies exit, so their commits would be apart "
            "from the key. Use the newest Onceward, and a FastAPI from 0.121 that it supports."
        )
