"""Tells from a statement's text what it may do."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import Any

_VERB = re.compile(r"(?:[\s(]++|--[^\n]*+|/\*.*?\*/)*+(\w*)(?:(?:\s++\w++)??\s++(TO)\b)?", re.I | re.S)
_CHANGE = re.compile(r"\b(?:INSERT\s|DELETE\s+FROM|UPDATE\s+\S+\s+(?:(?:AS\s+)?\w+\s+)?SET\b|MERGE\s)", re.I)
_ORM_TABLE = re.compile(r' FROM [("`]')
_ROW_LOCK = re.compile(r" FOR (?:NO KEY )?UPDATE")
_CACHED_CHARACTERS = 4096
_HARMLESS = {"SHOW", "EXPLAIN", "PRAGMA", "SET", "VALUES", "TABLE", "SAVEPOINT", "RELEASE"}
_CONTROL = {"BEGIN", "START", "COMMIT", "END", "ROLLBACK", "ABORT"}


class Kind(Enum):
    READ = auto()
    CALL = auto()  # a hand-written SELECT, whose functions may write
    WRITE = auto()
    CONTROL = auto()  # begins or ends a transaction


def kind_of(sql: str) -> Kind:
    return _kind_of_short(sql) if len(sql) < _CACHED_CHARACTERS else _kind_of(sql)


def _kind_of(sql: str) -> Kind:
    found = _VERB.match(sql)
    assert found
    verb = found[1].upper()
    if verb == "WITH" and _CHANGE.search(sql):
        return Kind.WRITE
    if verb in ("SELECT", "WITH"):
        return Kind.CALL if "(" in sql and not _ORM_TABLE.search(sql) else Kind.READ
    if verb in _HARMLESS or (verb == "ROLLBACK" and found[2]):
        return Kind.READ
    return Kind.CONTROL if verb in _CONTROL else Kind.WRITE


_kind_of_short = lru_cache(1024)(_kind_of)


def verb_of(sql: str) -> str:
    found = _VERB.match(sql)
    assert found
    return found[1].upper()


def locks_rows(sql: Any) -> bool:
    return isinstance(sql, str) and _ROW_LOCK.search(sql) is not None
