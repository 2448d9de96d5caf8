"""Makes the scope and the claim one dependency, where nobody could tell the difference.

FastAPI walks a dependency each time it is named, even when it has the value. The claim, which names the
scope, would so cost two walks more than the unprotected endpoint makes.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

from fastapi.dependencies.models import Dependant
from starlette.concurrency import run_in_threadpool

from onceward.web.decorator import Handler, Protection
from onceward.web.fastapi.endpoint import CALLER, PARAMETER, PASS, REQUEST, Identified


def take_shortcut(endpoint: Dependant, protection: Protection) -> None:
    ours: Any = next((each for each in endpoint.dependencies if each.name == PARAMETER), None)
    if ours is None or [each.name for each in ours.dependencies] != [CALLER]:  # it may be taken already
        return
    (scope,) = ours.dependencies
    # A decorator above ours may look at the handler's arguments, so FastAPI must give it all of them.
    outermost = getattr(endpoint.call, "__wrapped__", None) is protection.handler
    names = [each.name for each in endpoint.dependencies if outermost and each.name and _same(each, scope)]
    others = [each for each in endpoint.dependencies if each is not ours and each.name not in names]
    if not _is_plain_function(scope.call) or any(call is scope.call for call in _calls(others)):
        return
    call = _authenticate_and_claim(scope, names)
    # With dependency_overrides, FastAPI reads this for each request, and so solves the scope itself.
    vars(call)["__signature__"] = inspect.signature(ours.call)
    request = scope.request_param_name or REQUEST
    both = dataclasses.replace(scope, call=call, name=PARAMETER, request_param_name=request)
    endpoint.dependencies[:] = [
        both if each is ours else each for each in endpoint.dependencies if each.name not in names
    ]


def _authenticate_and_claim(scope: Any, names: list[str]) -> Handler:
    """`names` are the handler's parameters that ask for the scope's value."""
    is_async = inspect.iscoroutinefunction(scope.call)
    authenticate: Any = scope.call if is_async else partial(run_in_threadpool, scope.call)

    async def both(**values: Any) -> Identified:
        request = values.pop(REQUEST) if REQUEST in values else values[scope.request_param_name]
        caller = values[CALLER] if CALLER in values else await authenticate(**values)
        if this := request.scope.get(PASS):
            await this.identify(caller)
        return request.scope, dict.fromkeys(names, caller)

    return both


def _is_plain_function(call: object) -> bool:
    """Not one that FastAPI treats specially: a generator, a security scheme, or one marked or wrapped."""
    yields = inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call)
    return inspect.isfunction(call) and not (yields or vars(call))


def _same(one: Dependant, other: Dependant) -> bool:
    """In all that decides whether FastAPI would solve them once. The rest follows from `call`."""
    return all(
        getattr(one, field.name) == getattr(other, field.name)
        for field in dataclasses.fields(one)
        if not field.name.endswith(("name", "params", "dependencies"))
    )


def _calls(dependencies: list[Dependant]) -> Iterator[object]:
    for each in dependencies:
        yield each.call
        yield from _calls(each.dependencies)
