"""A view runs again after a conflict. What it changed in memory did not roll back with its rows."""

from collections.abc import Iterable
from copy import deepcopy
from io import BytesIO
from typing import Any

from django.db.models import Model
from django.utils.functional import LazyObject, empty


class Snapshot:
    """The request, its session, the view and their model instances, as the view first found them."""

    def __init__(self, request: Any, holders: Iterable[Any], arguments: Iterable[Any]) -> None:
        self._request, self._arguments = request, list(arguments)
        self._session = session = getattr(request, "session", None)
        self._states = [
            (each, vars(each).copy()) for each in (*holders, session) if hasattr(each, "__dict__")
        ]
        self._unsaved = deepcopy(vars(session)["_session_cache"]) if _is_modified(session) else None
        self._messages = getattr(getattr(request, "_messages", None), "_queued_messages", [])
        self._parsed = hasattr(request, "_files")
        self._message_count = len(self._messages)

    def restore(self) -> None:
        request = self._request
        if self._parsed:
            _rewind_files(request)
        else:
            request.close()
        for holder, state in self._states:
            vars(holder).clear()
            vars(holder).update(state)
        if self._unsaved is not None:
            vars(self._session)["_session_cache"] = deepcopy(self._unsaved)
        elif hasattr(self._session, "_session_cache"):
            del vars(self._session)["_session_cache"]  # it loads again
        del self._messages[self._message_count :]
        body = getattr(request, "_body", getattr(request, "_onceward_body", None))
        if body is not None:
            request._stream = BytesIO(body)
        values = [*self._arguments, *(value for _, state in self._states for value in state.values())]
        # Otherwise `request.user.balance -= 10` would take 20.
        for instance in {id(each): each for each in map(_evaluated, values) if _is_row(each)}.values():
            instance.refresh_from_db()


def _is_modified(session: Any) -> bool:
    return bool(getattr(session, "modified", False)) and hasattr(session, "_session_cache")


def _rewind_files(request: Any) -> None:
    for _, files in request._files.lists():
        for file in files:
            file.seek(0)


def _evaluated(value: Any) -> Any:
    if issubclass(type(value), LazyObject):
        return None if value._wrapped is empty else value._wrapped
    return value


def _is_row(value: Any) -> bool:
    return isinstance(value, Model) and not value._state.adding and value.pk is not None
