"""How a plain Django view's errors and lazy responses become finished ones."""

from collections.abc import Callable
from functools import cache
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction
from django.conf import settings
from django.core.exceptions import BadRequest, MiddlewareNotUsed, PermissionDenied, SuspiciousOperation
from django.core.handlers.exception import response_for_exception
from django.http import Http404
from django.http.multipartparser import MultiPartParserError
from django.utils.module_loading import import_string

_REFUSALS = (Http404, PermissionDenied, BadRequest, SuspiciousOperation, MultiPartParserError)


class PlainView:
    """One request's view. Django would do these things after it returns, which is after the commit."""

    def __init__(self, request: Any, view: Any) -> None:
        self.request = self.http_request = request
        self.view = view
        self.refusal: Exception | None = None  # to raise unless the key is completed

    def answer_error(self, error: Exception) -> Any:
        """The response that `error` stands for. Raises it if there is none."""
        # Without a resolver, a test has called the view directly and expects the error.
        if not isinstance(error, _REFUSALS) or self.request.resolver_match is None:
            raise error
        for hook in _hooks("process_exception"):
            if response := hook(self.request, error):
                return response
        return response_for_exception(self.request, error)

    def finish(self, response: Any) -> Any:
        if not callable(getattr(response, "render", None)):
            return response
        hooks = _hooks("process_template_response") if self.http_request.resolver_match else ()
        for hook in hooks:
            response = hook(self.http_request, response)
        response = response.render()
        if hooks:
            response.render = None  # or Django would call them again
        return response

    def check_replay(self) -> None:
        """Checks of access that the view itself would have made."""

    def deliver(self, response: Any) -> Any:
        return response

    def prepare_rerun(self) -> None:
        pass


def _hooks(name: str) -> tuple[Callable[..., Any], ...]:
    return _middleware_hooks(name, tuple(settings.MIDDLEWARE))


@cache
def _middleware_hooks(name: str, paths: tuple[str, ...]) -> tuple[Callable[..., Any], ...]:
    """Django's handler is out of a view's reach, so these come from instances of our own."""
    hooks = []
    for kind in map(import_string, reversed(paths)):
        if hasattr(kind, name):
            try:
                hook = getattr(kind(lambda request: None), name)
            except MiddlewareNotUsed:
                continue
            hooks.append(async_to_sync(hook) if iscoroutinefunction(hook) else hook)
    return tuple(hooks)
