"""Preconditions over a model's integer version field. Every writer of a row must raise its version."""

from collections.abc import Iterable
from typing import Any

from django.db.models import AutoField, F, Model, QuerySet
from django.shortcuts import get_object_or_404

from onceward.core.errors import SetupError
from onceward.web.django.config import get_onceward, scope_function, setting


def make_token(request: Any, rows: Iterable[Model], *, purpose: str, field: str = "version") -> str:
    """A token that holds for this caller while none of `rows` changes."""
    versions = _versions(rows, field)
    return get_onceward().preconditions().token(versions, scope=_scope(request), purpose=purpose)


def check_token[M: Model](
    request: Any, token: str | None, rows: QuerySet[M], *, purpose: str, field: str = "version"
) -> list[M]:
    """Lock `rows`, check that `token` was made for them as they are, and raise their versions."""
    preconditions = get_onceward().preconditions()
    locked = list(_locking(rows))
    # Rows that are gone make a token stale, and the core refuses to look at none.
    versions = _versions(locked, field) or {"": 0}
    preconditions.check_token(token, versions, scope=_scope(request), purpose=purpose)
    _raise_versions(locked, field)
    return locked


def make_etag(request: Any, row: Model, *, field: str = "version") -> str:
    """The value for an ETag header."""
    return get_onceward().preconditions().etag(_name(row, field), getattr(row, field), scope=_scope(request))


def check_etag[M: Model](
    request: Any, rows: QuerySet[M], *, field: str = "version", required: bool = True
) -> M:
    """Lock the one row in `rows`, check the request's If-Match against it, and raise its version."""
    preconditions = get_onceward().preconditions()
    row = get_object_or_404(_locking(rows))
    if_match = request.META.get("HTTP_IF_MATCH")
    preconditions.check_etag(
        if_match, _name(row, field), getattr(row, field), scope=_scope(request), required=required
    )
    _raise_versions([row], field)
    return row


def _scope(request: Any) -> str:
    return scope_function(setting().get("scope"))(request)


def _locking[M: Model](rows: QuerySet[M]) -> QuerySet[M]:
    # One order for every request, so that none deadlocks.
    return rows.select_for_update().order_by("pk")


def _name(row: Model, field: str) -> str:
    key: Any = row._meta.pk
    while key.is_relation and key.remote_field.parent_link:
        key = key.target_field
    generated = isinstance(key, AutoField) or key.has_default() or key.has_db_default()
    version: Any = row._meta.get_field(field)
    if not generated and not (version.has_default() and callable(version.default)):
        raise SetupError(
            f"A deleted {type(row).__name__} could be made again with its key and version, which would "
            f"revive its tokens. Give {field} a default that never repeats, such as default=time.time_ns "
            "on a BigIntegerField."
        )
    return f"{(row._meta.concrete_model or type(row))._meta.label_lower}:{row.pk}"


def _versions(rows: Iterable[Model], field: str) -> dict[str, Any]:
    return {_name(row, field): getattr(row, field) for row in rows}


def _raise_versions[M: Model](rows: list[M], field: str) -> None:
    manager = type(rows[0])._base_manager.db_manager(rows[0]._state.db)
    manager.filter(pk__in=[row.pk for row in rows]).update(**{field: F(field) + 1})
    for row in rows:
        setattr(row, field, getattr(row, field) + 1)
