"""What the FastAPI and Flask decorators share: options, a database per application, and misplacement."""

import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, Unpack, cast, overload

from onceward.core.errors import OncewardError, SetupError
from onceward.core.http import Effects, Route, RouteOptions, problem_answer
from onceward.core.records import Answer
from onceward.core.runner import Runner
from onceward.core.settings import Settings
from onceward.core.store import Store
from onceward.web.callers import Callers
from onceward.web.guarded import Guarded, lobby_for

log = logging.getLogger("onceward")

Handler = Callable[..., Any]

SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
_MARK = "_onceward_protection"  # functools.wraps carries it through other decorators


@dataclass(frozen=True, eq=False)
class Protection:
    """One use of the decorator."""

    decorator: Decorator
    handler: Handler
    effects: Effects
    options: RouteOptions

    @property
    def name(self) -> str:
        return getattr(self.handler, "__name__", type(self.handler).__name__)

    def out_of_reach(self) -> SetupError:
        return SetupError(
            f"{self.name} was called outside its protection, so it did not run. @idempotent goes on a "
            "route's own handler, and any decorator above it must use functools.wraps. The application must "
            "be given to Idempotency before it starts, and before middleware that rewrites paths."
        )


def protection_of(handler: object) -> Protection | None:
    return getattr(handler, _MARK, None)


def report(error: OncewardError) -> Answer:
    """The problem document for `error`. One that is the application's fault is also logged."""
    if error.status == 500:
        log.error("%s", error)
    return problem_answer(error)


class Binding:
    """The protected routes of one application, on its database."""

    def __init__(self, store: Store, runner: Runner) -> None:
        self.store, self._runner, self._lobby = store, runner, lobby_for(store)
        self._callers = Callers()
        self.guarded = cache(self._guard)

    def _guard(self, protection: Protection) -> Guarded:
        route = Route.of(self.store.settings, protection.effects, **protection.options)
        return Guarded(self.store, self._runner, route, self._lobby, self._callers)


class Decorator(ABC):
    def __init__(self, scope: Handler, effects: Effects, defaults: RouteOptions) -> None:
        if not callable(scope):
            raise SetupError("scope= must be a function that gives the authenticated caller's stable id.")
        Route.of(Settings.of(), effects, **defaults)
        self._scope, self._effects, self._defaults = scope, effects, defaults
        self._protections: list[Protection] = []

    @overload
    def __call__[H: Handler](self, handler: H, /) -> H: ...

    @overload
    def __call__[H: Handler](
        self, /, *, effects: Effects | None = None, **options: Unpack[RouteOptions]
    ) -> Callable[[H], H]: ...

    def __call__(
        self,
        handler: Handler | None = None,
        /,
        *,
        effects: Effects | None = None,
        **options: Unpack[RouteOptions],
    ) -> Any:
        """Protect a route's handler. Options given here replace those given to `Idempotency`."""
        chosen, merged = effects or self._effects, cast(RouteOptions, {**self._defaults, **options})
        Route.of(Settings.of(), chosen, **merged)

        def decorate(handler: Handler) -> Handler:
            _check_fit(handler)
            protection = Protection(self, handler, chosen, merged)
            wrapper = self._wrap(protection)
            setattr(wrapper, _MARK, protection)
            self._protections.append(protection)
            return wrapper

        return decorate if handler is None else decorate(handler)

    @abstractmethod
    def _wrap(self, protection: Protection) -> Handler: ...

    def _check_placement(self, routed: Iterable[tuple[Handler, Collection[str]]]) -> None:
        """`routed` gives each route's handler and methods."""
        used, bare = set(), set()
        for handler, methods in routed:
            if (protection := protection_of(handler)) is None:
                bare.add(_innermost(handler))
            elif not SAFE_METHODS.issuperset(methods):
                used.add(protection)
            else:
                bare.add(id(protection))
        for protection in self._protections:
            if protection not in used and id(protection) in bare:
                raise SetupError(f"@idempotent does nothing on {protection.name}, whose route only reads.")
            if protection not in used and _innermost(protection.handler) in bare:
                raise SetupError(
                    f"@idempotent does nothing on {protection.name}, whose route was made first. "
                    "Move it below the route's decorator."
                )


def _innermost(handler: Handler) -> int:
    return id(inspect.unwrap(getattr(handler, "__func__", handler)))


def _check_fit(handler: object) -> None:
    if inspect.isclass(handler) or not callable(handler):
        raise SetupError("@idempotent goes on a function or a method, and takes its options by name.")
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise SetupError("@idempotent cannot go on a generator, because a stream cannot be recorded.")
    if protection := protection_of(handler):
        raise SetupError(f"{protection.name} has @idempotent twice. Remove one.")
