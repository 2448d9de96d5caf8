"""System checks, so that wrong set-up fails at start-up and not at the first payment."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.conf import settings
from django.core.checks import CheckMessage, Error
from django.db import DEFAULT_DB_ALIAS, connections
from django.urls import get_resolver

from onceward.core.errors import SetupError
from onceward.web.django.config import get_onceward, setting
from onceward.web.django.decorators import check_authentication_is_outside, class_protection
from onceward.web.django.protection import Protection, protection_of
from onceward.web.django.schema import missing_versions, running_command


def check_views(**context: object) -> list[CheckMessage]:
    problems: dict[str, CheckMessage] = {}
    try:
        get_onceward()
    except SetupError as error:
        return [Error(str(error), id="onceward.E001")]
    for view in _views(get_resolver().url_patterns if getattr(settings, "ROOT_URLCONF", None) else ()):
        try:
            for protection in _protections(view):
                protection.policy()
        except SetupError as error:
            name = getattr(view, "cls", getattr(view, "view_class", view))
            obj = f"{name.__module__}.{getattr(name, '__name__', type(name).__name__)}"
            problems.setdefault(str(error), Error(str(error), obj=obj, id="onceward.E002"))
    return list(problems.values())


def _views(patterns: Sequence[Any]) -> Iterator[Any]:
    for pattern in patterns:
        if hasattr(pattern, "url_patterns"):
            yield from _views(pattern.url_patterns)
        elif hasattr(pattern, "callback"):
            yield pattern.callback


def _protections(view: Any) -> Iterator[Protection]:
    kind = getattr(view, "cls", None) or getattr(view, "view_class", None)
    if not isinstance(kind, type):
        yield from filter(None, [protection_of(view)])
        return
    names = getattr(view, "actions", None) or {name: name for name in getattr(kind, "http_method_names", ())}
    handlers = {method.upper(): getattr(kind, name) for method, name in names.items() if hasattr(kind, name)}
    inherited = class_protection(kind)
    for method, handler in handlers.items():
        if own := protection_of(handler):
            if not any(handlers.get(each) is handler for each in own.methods):
                raise SetupError(f"@idempotent would do nothing on {kind.__name__}'s {method} handler.")
            yield own
        elif inherited and method in inherited.methods:
            check_authentication_is_outside(handler)
            yield inherited
    # A viewset has other routes, which may be the ones that write.
    if inherited and not hasattr(view, "actions") and not inherited.methods & handlers.keys():
        methods = " or ".join(sorted(inherited.methods))
        raise SetupError(f"{kind.__name__} has no {methods} handler to protect. Set its methods option.")


def check_tables(databases: Sequence[str] | None = None, **context: object) -> list[CheckMessage]:
    try:
        alias = setting().get("database", DEFAULT_DB_ALIAS)
    except SetupError:
        return []  # reported above
    if alias not in (databases or ()) or running_command("migrate"):
        return []
    if not missing_versions(connections[alias]):
        return []
    message = f"Onceward's tables are missing from the database {alias!r}, or out of date."
    return [Error(message, hint="Run manage.py migrate.", id="onceward.E003")]
