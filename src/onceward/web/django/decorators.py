"""`@idempotent` and `IdempotentMixin`. Both wrap the handler itself, so all authentication comes first."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Unpack, cast, overload

from asgiref.sync import async_to_sync, iscoroutinefunction, sync_to_async
from django.http import HttpRequest
from django.views import View

from onceward.core.errors import SetupError
from onceward.web.django.calls import Call
from onceward.web.django.config import UNSAFE_METHODS, ViewOptions
from onceward.web.django.protection import MARK, Protection, protection_of
from onceward.web.django.views import PlainView
lazy from onceward.web.django.drf import RestView, extend_initial

_CLASS_METHODS = frozenset({"POST", "PATCH"})
_CLASS_MARK = "_onceward_class_protection"
_READING_HANDLERS = frozenset({"get", "head", "options", "list", "retrieve"})
_HOOKS = frozenset({"form_valid", "form_invalid", "perform_create", "perform_update", "perform_destroy"})


@overload
def idempotent[F: Callable[..., Any]](view: F, /) -> F: ...
@overload
def idempotent[F: Callable[..., Any]](**options: Unpack[ViewOptions]) -> Callable[[F], F]: ...
def idempotent(view: Any = None, /, **options: Unpack[ViewOptions]) -> Any:
    """Protect a function view, a handler method or a view class. Put it below any authentication."""

    def decorate(view: Any) -> Any:
        if isinstance(view, type):
            return _protect_class(view, Protection(options, _CLASS_METHODS))
        _check_place(view)
        return _protect(view, Protection(options, UNSAFE_METHODS))

    return decorate if view is None else decorate(view)


class IdempotentMixin:
    """Protects a view class's POST and PATCH handlers, actions included. List it before the view class."""

    idempotency: ClassVar[ViewOptions] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        framework = [kind for kind in order if kind is View or kind.__module__ == "rest_framework.views"]
        if framework and order.index(framework[0]) < order.index(IdempotentMixin):
            raise SetupError(
                f"IdempotentMixin would do nothing here. List it first in {cls.__name__}'s bases."
            )
        setattr(cls, _CLASS_MARK, Protection(cls.idempotency, _CLASS_METHODS))
        _prepare_rest_framework()

    def dispatch(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        _protect_handler(self, request)
        return cast(Any, super()).dispatch(request, *args, **kwargs)


def class_protection(kind: type) -> Protection | None:
    return getattr(kind, _CLASS_MARK, None)


def _protect_class(kind: Any, protection: Protection) -> Any:
    if not issubclass(kind, View):
        raise SetupError(f"@idempotent is for views, and {kind.__name__} is not one.")
    original = kind.dispatch

    @functools.wraps(original)
    def dispatch(view: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        _protect_handler(view, request)
        return original(view, request, *args, **kwargs)

    kind.dispatch = dispatch
    setattr(kind, _CLASS_MARK, protection)
    _prepare_rest_framework()
    return kind


def _protect_handler(view: Any, request: Any) -> None:
    protection, name = getattr(view, _CLASS_MARK), request.method.lower()
    if request.method not in protection.methods:
        return
    handler = getattr(view, name, None)
    if handler is not None and protection_of(handler) is None:  # its own decorator has the last word
        check_authentication_is_outside(handler)
        setattr(view, name, _protect(handler, protection))


def _check_place(view: Any) -> None:
    if not callable(view):
        raise SetupError("@idempotent takes its options by name, as in @idempotent(required=False).")
    name = getattr(view, "__name__", "")
    is_method = "." in getattr(view, "__qualname__", "").rpartition("<locals>.")[2]
    if hasattr(view, "view_class") or hasattr(view, "cls") or (is_method and name == "dispatch"):
        raise SetupError(
            "@idempotent would run before this view's authentication, so a replay would skip it. "
            "Put it below @api_view, on the handler method, or on the class."
        )
    if is_method and name in _READING_HANDLERS | _HOOKS:
        raise SetupError(
            f"@idempotent would do nothing on {name}(). Put it on post, create, an action, or the class."
        )
    check_authentication_is_outside(view)
    _prepare_rest_framework()


def check_authentication_is_outside(handler: Any) -> None:
    # The mark of login_required, permission_required and user_passes_test.
    if hasattr(handler, "redirect_field_name"):
        raise SetupError(
            f"A replay would skip the access check on {handler.__qualname__}. Put @idempotent on that "
            "function, below login_required or permission_required."
        )


def _prepare_rest_framework() -> None:
    # A module with a DRF view has imported this before it decorates the view.
    if hasattr(sys.modules.get("rest_framework.views"), "APIView"):
        extend_initial()


def _protect(handler: Any, protection: Protection) -> Any:
    def respond(view: PlainView, call: Any, args: Any, kwargs: Any) -> Any:
        view.http_request._onceward_protected = True
        try:
            arguments = (*args, *kwargs.values())
            return Call(protection.policy(), view, lambda: call(*args, **kwargs), arguments).respond()
        finally:
            view.http_request._onceward_protected = False

    def protected(*args: Any, **kwargs: Any) -> Any:
        view = _view_to_protect(protection, handler, args, kwargs)
        return handler(*args, **kwargs) if view is None else respond(view, handler, args, kwargs)

    async def protected_async(*args: Any, **kwargs: Any) -> Any:
        view = _view_to_protect(protection, handler, args, kwargs)
        if view is None:
            return await handler(*args, **kwargs)
        # The transaction lives in the request's sync thread, where the async ORM runs its queries too.
        return await sync_to_async(respond)(view, async_to_sync(handler), args, kwargs)

    wrapper = functools.wraps(handler)(protected_async if iscoroutinefunction(handler) else protected)
    setattr(wrapper, MARK, protection)
    return wrapper


def _view_to_protect(protection: Protection, handler: Any, args: Any, kwargs: Any) -> PlainView | None:
    for request in (*args[:2], kwargs.get("request")):
        http_request = getattr(request, "_request", request)
        if isinstance(http_request, HttpRequest):
            break
    else:
        raise SetupError(f"@idempotent is for views, and {handler.__qualname__} was not given a request.")
    # A protected view that calls another, as partial_update calls update, is one operation.
    if http_request.method not in protection.methods or getattr(http_request, "_onceward_protected", False):
        return None
    if request is http_request:
        method = getattr(handler, "func", handler)  # method_decorator binds a partial
        bound = getattr(method, "__self__", None)
        return PlainView(request, args[0] if args and isinstance(args[0], View) else bound)
    return RestView(request)
