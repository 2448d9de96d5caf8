"""Which Python values Onceward takes as results and payloads, and the plain data that each stands for."""

import dataclasses
from collections.abc import Callable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import msgspec

MAX_DEPTH = 128

_MAX_STEPS_SHOWN = 12
_MAX_NAME_SHOWN_CHARACTERS = 40

# Subclasses are read through the base type, so that an overridden __str__ changes nothing.
_BASES: tuple[tuple[Any, Callable[[Any], object]], ...] = (
    (str, str.__str__),
    (int, int.__int__),
    (float, float.__float__),
    (list, list),
    (tuple, tuple),
    (set, set),
    (frozenset, frozenset),
    (bytes | bytearray | memoryview, lambda value: bytes(memoryview(value))),
    (Decimal, Decimal),
    (UUID, lambda value: UUID(int=value.int)),
)
_ROW_PACKAGES = ("asyncpg", "sqlalchemy", "sqlite3")

# Never converted: both users read these, and their subclasses, through the base type's methods.
TEMPORAL = (date, time, timedelta)


class Unfit(Exception):
    """A value that is refused. Each container adds its step as the error passes through it."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.steps: list[str] = []

    @classmethod
    def too_deep(cls, value: object) -> Unfit:
        name = type(value).__name__
        return cls(f"a {name} that is part of a cycle, or nested more than {MAX_DEPTH} levels deep,")

    def at_index(self, index: int) -> None:
        self.steps.append(f"[{index}]")

    def at_key(self, key: object) -> None:
        # Keys can be data too, so only those that read as field names are shown.
        shown = isinstance(key, str) and key.isidentifier() and len(key) <= _MAX_NAME_SHOWN_CHARACTERS
        self.steps.append(f".{key}" if shown else "[...]")

    def describe(self, root: str) -> str:
        path = "".join(self.steps[::-1][:_MAX_STEPS_SHOWN])
        more = "..." if len(self.steps) > _MAX_STEPS_SHOWN else ""
        return (
            f"The {root} holds {self.what} at {root}{path}{more}. Use plain data: JSON's types, "
            "tuples, sets, bytes, UUIDs, decimals, dates and times, or dataclasses and models made of them."
        )


def plain(value: Any, *, hidden_fields: bool) -> object:
    """The built-in value that `value` stands for. What it contains is left as it is.

    `hidden_fields` keeps the fields that a pydantic model excludes from its output.
    """
    kind = type(value)
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    if isinstance(value, msgspec.Struct):
        return {k: v for k, v in msgspec.structs.asdict(value).items() if v is not msgspec.UNSET}
    if hasattr(kind, "__pydantic_root_model__"):
        if kind.__pydantic_root_model__:
            return value.root
        # Not model_dump(): it runs serializers, and skips what an ORM has not loaded.
        names = [name for name, field in kind.model_fields.items() if hidden_fields or not field.exclude]
        return {name: getattr(value, name) for name in names} | (value.model_extra or {})
    if _is_row(kind):
        return _columns(value)
    if isinstance(value, Mapping):
        # A multi-valued mapping of Django, Werkzeug or Starlette shows only one value per name.
        if hasattr(value, "getlist"):
            return {name: value.getlist(name) for name in value}
        return dict(value.items())
    for base, convert in _BASES:
        if isinstance(value, base):
            return convert(value)
    raise Unfit(f"a value of type {kind.__qualname__}")


def duration_parts(value: timedelta) -> tuple[int, int, int]:
    """Days, seconds and microseconds. Subclasses give these attributes meanings of their own."""
    exact = timedelta.__pos__(value)
    return exact.days, exact.seconds, exact.microseconds


def _is_row(kind: type) -> bool:
    return any(
        base.__name__ in ("Row", "Record") and base.__module__.partition(".")[0] in _ROW_PACKAGES
        for base in kind.__mro__
    )


def _columns(row: Any) -> dict[str, object]:
    names = list(row._fields if hasattr(type(row), "_fields") else row.keys())
    columns = dict(zip(names, row, strict=False))
    if len(columns) != len(row):
        raise Unfit(f"a {type(row).__name__} whose columns do not each have a name of their own")
    return columns
