"""Results as typed JSON. This is a stored format: tags may be added, and none may change.

What JSON cannot hold is an object with one member, whose name is a tag such as `$uuid`. The data
never names a class, so reading it runs no code of the writer's choosing.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from math import isfinite
from typing import Any
from uuid import UUID

import msgspec

from onceward.core.errors import ResultNotStorable
from onceward.core.values import MAX_DEPTH, TEMPORAL, Unfit, duration_parts, plain

_write_json = msgspec.json.Encoder().encode
_read_json = msgspec.json.Decoder().decode
_find_surrogate = re.compile("[\ud800-\udfff]").search
_INT64_LIMIT = 2**63


def encode(value: object) -> bytes:
    """The stored form of `value`. Raises ResultNotStorable for what `decode` could not give back."""
    try:
        return _write_json(_pack(value, 0))
    except Unfit as unfit:
        raise ResultNotStorable(unfit.describe("result")) from None


def decode(data: bytes) -> Any:
    """The value that `encode` stored. Raises ValueError for what is not JSON or has an unknown tag."""
    data = bytes(data)  # Some drivers return a memoryview.
    try:
        tree = _read_json(data)
    except msgspec.DecodeError:
        raise ValueError("The stored result is not JSON.") from None
    return _unpack(tree) if b'"$' in data else tree


def _pack(value: Any, depth: int) -> object:
    kind = type(value)
    if kind is str:
        if value.isascii() or not _find_surrogate(value):
            return value
        return {"$str": b64encode(value.encode(errors="surrogatepass")).decode()}
    if kind is int:
        # Hexadecimal, since Python limits the length of decimal integers.
        return value if -_INT64_LIMIT <= value < _INT64_LIMIT else {"$int": f"{value:x}"}
    if value is None or kind is bool:
        return value
    if kind is float:
        return value if isfinite(value) else {"$float": repr(value)}
    if pack := _PACKERS.get(kind):
        if depth >= MAX_DEPTH:
            raise Unfit.too_deep(value)
        return pack(value, depth + 1)
    if kind is UUID:
        return {"$uuid": str(value)}
    if kind is Decimal:
        return {"$decimal": str(value)}
    if kind is bytes:
        return {"$bytes": b64encode(value).decode()}
    if isinstance(value, TEMPORAL):
        return _pack_temporal(value)
    return _pack(plain(value, hidden_fields=False), depth)


def _pack_temporal(value: date | time | timedelta) -> object:
    if isinstance(value, datetime):
        return {"$datetime": datetime.isoformat(value)}
    if isinstance(value, date):
        return {"$date": date.isoformat(value)}
    if isinstance(value, time):
        return {"$time": time.isoformat(value)}
    return {"$timedelta": duration_parts(value)}


def _pack_items(items: Iterable[object], depth: int) -> list[object]:
    packed: list[object] = []
    try:
        for item in items:
            packed.append(_pack(item, depth))
    except Unfit as unfit:
        unfit.at_index(len(packed))
        raise
    return packed


def _pack_keys(keys: Iterable[object], depth: int) -> list[object]:
    # A frozen dataclass is a fit key, but the dict that it would come back as is not.
    packed = _pack_items(keys, depth)
    try:
        if len({_unpack(key) for key in packed}) == len(packed):
            return packed
    except TypeError:
        pass
    names = ", ".join(sorted({type(key).__name__ for key in keys}))
    raise Unfit(f"keys or set members ({names}) that would be unhashable or equal as plain data")


def _pack_dict(mapping: dict[Any, Any], depth: int) -> object:
    packed = {}
    fits_json = True
    try:
        for key, item in mapping.items():
            # The commonest values skip the call.
            packed[key] = item if type(item) is str and item.isascii() else _pack(item, depth)
            if type(key) is not str or (not key.isascii() and _find_surrogate(key)):
                fits_json = False
    except Unfit as unfit:
        unfit.at_key(key)
        raise
    if fits_json and not (len(packed) == 1 and key.startswith("$")):
        return packed
    return {"$dict": list(zip(_pack_keys(packed, depth), packed.values(), strict=True))}


_PACKERS: dict[type, Callable[[Any, int], object]] = {
    dict: _pack_dict,
    list: _pack_items,
    tuple: lambda value, depth: {"$tuple": _pack_items(value, depth)},
    set: lambda value, depth: {"$set": sorted(_pack_keys(value, depth), key=_write_json)},
    frozenset: lambda value, depth: {"$frozenset": sorted(_pack_keys(value, depth), key=_write_json)},
}


def _unpack(tree: Any) -> Any:
    if type(tree) is list:
        return list(map(_unpack, tree))
    if type(tree) is not dict:
        return tree
    if len(tree) == 1:
        [(tag, content)] = tree.items()
        if tag.startswith("$"):
            if tag not in _UNPACKERS:
                raise ValueError(
                    "The stored result has an unknown tag. A newer Onceward may have written it."
                )
            return _UNPACKERS[tag](content)
    return dict(zip(tree, map(_unpack, tree.values()), strict=True))


_UNPACKERS: dict[str, Callable[[Any], object]] = {
    "$bytes": b64decode,
    "$date": date.fromisoformat,
    "$datetime": datetime.fromisoformat,
    "$decimal": Decimal,
    "$dict": lambda pairs: {_unpack(key): _unpack(item) for key, item in pairs},
    "$float": float,
    "$frozenset": lambda items: frozenset(map(_unpack, items)),
    "$int": lambda digits: int(digits, 16),
    "$set": lambda items: set(map(_unpack, items)),
    "$str": lambda text: b64decode(text).decode(errors="surrogatepass"),
    "$time": time.fromisoformat,
    "$timedelta": lambda parts: timedelta(*parts),
    "$tuple": lambda items: tuple(map(_unpack, items)),
    "$uuid": UUID,
}
