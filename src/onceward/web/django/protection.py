"""The mark that a protected handler carries."""

from collections.abc import Mapping
from typing import Any

from onceward.web.django.config import Policy, check_options, methods_of, setting

MARK = "_onceward_protection"


class Protection:
    def __init__(self, options: Mapping[str, Any], default_methods: frozenset[str]) -> None:
        check_options(options)
        self.methods = methods_of(options, default_methods)
        self._options = options
        self._policy: Policy | None = None

    def policy(self) -> Policy:
        """Made on first use, since views are imported before the settings that tests override."""
        if self._policy is None or self._policy.source is not setting():
            self._policy = Policy.of(self._options)
        return self._policy


def protection_of(handler: Any) -> Protection | None:
    protection: Protection | None = getattr(unwrap_api_view(handler), MARK, None)
    return protection


def unwrap_api_view(handler: Any) -> Any:
    """The function behind a handler that DRF's @api_view made, or else the handler."""
    if getattr(handler, "__module__", None) != "rest_framework.decorators":
        return handler
    cells = dict(zip(handler.__code__.co_freevars, handler.__closure__ or (), strict=True))
    return cells["func"].cell_contents if "func" in cells else handler
