"""The parts that run inside FastAPI's handling: a dependency that claims, and the endpoint's wrapper."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Awaitable
from inspect import Parameter
from typing import Annotated, Any, Protocol

from fastapi import Depends, Request

from onceward.web.asgi_messages import Scope
from onceward.web.decorator import SAFE_METHODS, Handler, Protection
from onceward.web.late import LateExchange

PASS = "onceward.pass"
PARAMETER = "onceward_identified"  # the endpoint's
REQUEST, CALLER = "onceward_request", "onceward_caller"  # the dependency's

Identified = tuple[Scope, dict[str, Any]]  # with any arguments that FastAPI has not given the handler
_NOT_ROUTED: Identified = {}, {}


class Pass(Protocol):
    """What the ASGI scope holds while FastAPI handles a protected request."""

    exchange: LateExchange
    protection: Protection

    def identify(self, caller: object) -> Awaitable[None]: ...


def scope_dependency(scope: Handler) -> Handler:
    async def claim(onceward_request: Request, onceward_caller: Annotated[Any, Depends(scope)]) -> Identified:
        if this := onceward_request.scope.get(PASS):
            await this.identify(onceward_caller)
        return onceward_request.scope, {}

    return claim


def protect_endpoint(protection: Protection, dependency: Handler) -> Handler:
    handler = protection.handler

    def endpoint_sync(*args: Any, **values: Any) -> Any:
        scope, more = values.pop(PARAMETER, _NOT_ROUTED)
        this: Pass | None = scope.get(PASS)
        if this is not None and this.protection is protection:
            this.exchange.enter()
        elif scope.get("method") not in SAFE_METHODS:
            raise protection.out_of_reach()
        return handler(*args, **values, **more)

    async def endpoint_async(*args: Any, **values: Any) -> Any:
        return await endpoint_sync(*args, **values)

    is_async = any(
        map(inspect.iscoroutinefunction, (handler, inspect.unwrap(handler), type(handler).__call__))
    )
    endpoint = functools.wraps(handler)(endpoint_async if is_async else endpoint_sync)
    # As FastAPI does, it allows annotations whose names exist only for type checkers.
    signature = inspect.signature(handler, annotation_format=Format.FORWARDREF)
    vars(endpoint)["__signature__"] = _with_dependency(signature, dependency)
    return endpoint


def _with_dependency(signature: inspect.Signature, dependency: Handler) -> inspect.Signature:
    """It goes first, so that the endpoint's other dependencies run under the key."""
    given = list(signature.parameters.values())
    receiver = given[:1] if given and given[0].name in ("self", "cls") else []
    rest = [
        each if each.kind is Parameter.VAR_KEYWORD else each.replace(kind=Parameter.KEYWORD_ONLY)
        for each in given[len(receiver) :]
    ]
    ours = Parameter(PARAMETER, Parameter.KEYWORD_ONLY, default=Depends(dependency))
    return signature.replace(parameters=[*receiver, ours, *rest])
