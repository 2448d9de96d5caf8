"""Django REST framework authenticates inside its view and renders after it. The claim goes in between."""

import functools
from contextlib import suppress
from typing import Any

from django.db import transaction
from django.http import Http404
from rest_framework.exceptions import NotFound, Throttled
from rest_framework.permissions import BasePermission
from rest_framework.request import Empty
from rest_framework.views import APIView

from onceward.core.errors import OncewardError
from onceward.web.django.messages import KEY_VARIABLE, buffer_body
from onceward.web.django.protection import protection_of
from onceward.web.django.views import PlainView


class RestView(PlainView):
    def __init__(self, request: Any) -> None:
        super().__init__(request, request.parser_context["view"])
        self.http_request = request._request
        self.refusal = vars(request).get("_onceward_throttled")
        self._headers = dict(self.view.headers)

    def answer_error(self, error: Exception) -> Any:
        return self.view.handle_exception(error)

    def finish(self, response: Any) -> Any:
        view = self.view
        view.headers = dict(self._headers)
        return super().finish(view.finalize_response(self.request, response, *view.args, **view.kwargs))

    def check_replay(self) -> None:
        """Object permissions are checked by get_object(), inside the handler that a replay skips."""
        view = self.view
        lookup = getattr(view, "lookup_url_kwarg", None) or getattr(view, "lookup_field", None)
        if lookup not in view.kwargs or not any(map(_judges_objects, view.get_permissions())):
            return
        # The first attempt may have removed the object. A view without a queryset fails an assertion.
        with suppress(Http404, NotFound, AssertionError), transaction.atomic():
            view.get_object()

    def deliver(self, response: Any) -> Any:
        """It is finished, and an application's finalize_response may not expect it, or a second call."""
        finalize = self.view.finalize_response

        def unless_finished(request: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
            del self.view.finalize_response
            return given if given is response else finalize(request, given, *args, **kwargs)

        self.view.finalize_response = unless_finished
        return response

    def prepare_rerun(self) -> None:
        """The last run may have changed request.data, so parse it again."""
        request, http_request = self.request, self.http_request
        if hasattr(http_request, "_body") or hasattr(http_request, "_onceward_body"):
            http_request._read_started = False
            request._data = request._files = request._full_data = request._stream = Empty


def _judges_objects(permission: Any) -> bool:
    return type(permission).has_object_permission is not BasePermission.has_object_permission


@functools.cache
def extend_initial() -> None:
    """A decorator on a handler runs after `initial`, which may consume the body or throttle a retry."""
    original = APIView.initial

    @functools.wraps(original)
    def initial(view: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        keyed = KEY_VARIABLE in request._request.META
        method = request._request.method
        protection = protection_of(getattr(view, method.lower(), None)) if keyed else None
        if protection is None or method not in protection.methods:
            return original(view, request, *args, **kwargs)
        with suppress(OncewardError):  # raised again after authentication, which comes first
            buffer_body(protection.policy().route, request._request)
        try:
            original(view, request, *args, **kwargs)
        except Throttled as throttled:
            if not _is_last_step(throttled):
                raise
            request._onceward_throttled = throttled
        return None

    APIView.initial = initial  # type: ignore[method-assign, assignment]


def _is_last_step(throttled: Throttled) -> bool:
    """An authenticator or a permission may throttle too, and then the checks after it have not run."""
    traceback = throttled.__traceback__
    for _ in range(2):  # our `initial`, then DRF's
        traceback = traceback and traceback.tb_next
    return traceback is not None and traceback.tb_frame.f_code.co_name == "check_throttles"
