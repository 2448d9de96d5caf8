"""Parameters in PostgreSQL's binary format: text, bytea, bigint, or a list of one of them.

The format does not name its type, so the SQL must cast each parameter, or give it to a function.
"""

import struct
from collections.abc import Callable
from functools import cache
from operator import methodcaller
from typing import Any

from onceward.core.ports import Params
from onceward.db.statements import numbered

INT32 = struct.Struct("!i").pack
_ARRAY_HEAD = struct.Struct("!5i").pack
_OIDS = {bytes: 17, int: 20, str: 25}


@cache
def _encoders(encoding: str) -> dict[type, Callable[[Any], Any]]:
    """By the exact type of a value."""

    def array(values: list[Any]) -> bytes:
        """One dimension, not empty, and no NULL."""
        kind = type(values[0])
        return _ARRAY_HEAD(1, 0, _OIDS[kind], len(values), 1) + sized(list(map(by_type[kind], values)))

    by_type: dict[type, Callable[[Any], Any]] = {
        bytes: bytes,
        int: struct.Struct("!q").pack,
        str: str.encode if encoding == "utf-8" else methodcaller("encode", encoding),
        list: array,
        type(None): lambda _: None,
    }
    return by_type


def encode(sql: str, params: Params, encoding: str) -> list[Any]:
    """In the order of the statement's `numbered` parameters. NULL stays None."""
    encoders = _encoders(encoding)
    return [encoders[type(value := params[name])](value) for name in numbered(sql)[1]]


def sized(values: list[bytes]) -> bytes:
    """Each value after its length."""
    return b"".join([INT32(len(value)) + value for value in values])
