"""The ONCEWARD setting, and the `Onceward` of each database."""

import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.module_loading import import_string

from onceward.api import Onceward
from onceward.core.errors import SetupError
from onceward.core.http import Effects, Route, RouteOptions
from onceward.core.keys import check_name
from onceward.core.runner import SYNC, run_sync
from onceward.core.settings import Options, Settings
from onceward.db.drivers.django.driver import DjangoDriver

APP = "onceward.web.django"
UNSAFE_METHODS = frozenset({"POST", "PUT", "PATCH", "DELETE"})

_instances: dict[str, Onceward] = {}
_making = threading.Lock()


class ViewOptions(RouteOptions, total=False):
    scope: Callable[[Any], Any] | str
    effects: Effects
    methods: Collection[str]
    database: str
    other_databases: Collection[str]


_VIEW_OPTIONS = ViewOptions.__annotations__.keys()
# Django's connections are not pooled here, and the methods are each view's own.
_SETTINGS = (_VIEW_OPTIONS | Options.__annotations__.keys()) - {"pool_size", "methods"}


@cache
def setting() -> Mapping[str, Any]:
    """ONCEWARD, under the names that the options have in Python."""
    if not apps.is_installed(APP):
        raise SetupError(f'Add "{APP}" to INSTALLED_APPS, and run manage.py migrate.')
    given = getattr(settings, "ONCEWARD", {})
    if not isinstance(given, Mapping):
        raise SetupError('ONCEWARD must be a dict, such as {"SCOPE": ..., "EFFECTS": "database"}.')
    known = sorted(name.upper() for name in _SETTINGS)
    if unknown := [name for name in given if name not in known]:
        raise SetupError(f"ONCEWARD has no {unknown[0]!r}. Its keys are {', '.join(known)}.")
    return {name.lower(): value for name, value in given.items()}


def forget(setting: str, **signal: object) -> None:
    """Follows override_settings."""
    if setting in ("ONCEWARD", "INSTALLED_APPS"):
        _clear()


def _clear() -> None:
    setting.cache_clear()
    _instances.clear()


def get_onceward(using: str | None = None) -> Onceward:
    """The `Onceward` of a database in DATABASES. Its work gets Django's connection, and may use the ORM."""
    alias = using or setting().get("database", DEFAULT_DB_ALIAS)
    if alias not in _instances:
        with _making:
            if alias not in _instances:
                _instances[alias] = _make(alias)
    return _instances[alias]


def library_options() -> Any:
    return {name: value for name, value in setting().items() if name in Options.__annotations__}


def _make(alias: str) -> Onceward:
    options = library_options()
    others = _aliases(setting().get("other_databases", ()))
    driver = DjangoDriver(_known(alias), Settings.of(**options), others)
    once = Onceward(driver, **options)
    driver.store = once._store
    return once


def _known(alias: str) -> str:
    if alias not in connections:
        raise SetupError(f"DATABASES has no {alias!r}.")
    return alias


def _aliases(given: Collection[str]) -> frozenset[str]:
    if isinstance(given, str):
        raise SetupError("other_databases must be a list of names from DATABASES, not one string.")
    return frozenset(map(_known, given))


def _function(name: str, given: Any) -> Any:
    try:
        function = import_string(given) if isinstance(given, str) else given
    except ImportError as error:
        raise SetupError(f"{name} cannot be imported: {error}.") from error
    if not callable(function):
        raise SetupError(f"{name} must be a function of the request, or its dotted path.")
    return function


def scope_function(given: Any) -> Callable[[Any], str]:
    if given is None:
        raise SetupError(
            'Say whose keys these are: ONCEWARD["SCOPE"] is a function, or its dotted path, from the request '
            "to the caller's stable id, such as lambda request: request.user.pk."
        )
    function = _function("SCOPE", given)

    def scope_of(request: Any) -> str:
        scope = run_sync(SYNC.call(function, request))
        if scope is None:
            raise SetupError(
                "SCOPE gave None, as it does for a caller who is not logged in. Require authentication on "
                "this view, and put @idempotent below the decorator that does so."
            )
        return check_name("scope", scope)

    return scope_of


def check_options(options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - _VIEW_OPTIONS:
        raise SetupError(f"Unknown option {min(unknown)}. The options are {', '.join(_VIEW_OPTIONS)}.")


def methods_of(options: Mapping[str, Any], default: frozenset[str]) -> frozenset[str]:
    given = options.get("methods", default)
    methods = frozenset(method.upper() for method in given)
    if not methods or not methods <= UNSAFE_METHODS:
        raise SetupError(f"methods must be a list from {', '.join(sorted(UNSAFE_METHODS))}; got {given!r}.")
    return methods


@dataclass(frozen=True, slots=True)
class Policy:
    """A view's options, over the setting's."""

    source: Mapping[str, Any]  # the setting that it was made from
    once: Onceward
    alias: str
    route: Route
    form_route: Route
    scope_of: Callable[[Any], str]
    other_databases: frozenset[str]

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        source = setting()
        merged = {**source, **options}
        alias = merged.get("database", DEFAULT_DB_ALIAS)
        once = get_onceward(alias)
        scope_of = scope_function(merged.get("scope"))
        if merged.get("effects") is None:
            raise SetupError(
                'Say where the views\' effects are: ONCEWARD["EFFECTS"] is "database" if a rollback undoes '
                'them all, "steps" if they are all in steps, or "external" if they call anyone else.'
            )
        own: Any = {name: value for name, value in merged.items() if name in RouteOptions.__annotations__}
        if own.get("authorize_replay") is not None:
            own["authorize_replay"] = _function("authorize_replay", own["authorize_replay"])
        route = Route.of(once._store.settings, merged["effects"], **own)
        # Django masks this token anew for each page, so a form sent again may carry another.
        form_route = replace(route, exclude=(*route.exclude, "csrfmiddlewaretoken"))
        others = _aliases(merged.get("other_databases", ()))
        return cls(source, once, alias, route, form_route, scope_of, others)
