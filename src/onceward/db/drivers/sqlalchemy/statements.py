"""What an application's statement does, as far as its text shows. In doubt, it is taken to write."""

import re
from collections.abc import Collection
from enum import IntEnum, auto
from functools import lru_cache


class Kind(IntEnum):
    READ = auto()
    SETTING = auto()  # changes no row, but a rollback would undo it
    LOCK = auto()  # the same
    CALL = auto()  # a query with a function that may write
    WRITE = auto()
    BEGIN = auto()
    SAVEPOINT = auto()
    RELEASE = auto()
    ROLLBACK_TO = auto()
    END = auto()


_LONGEST_CACHED = 8192
_QUOTED = "quoted__"
_NOT_CODE = re.compile(
    r"'[^']*+'|(?P<name>\"[^\"]*+\"|`[^`]*+`)|--[^\n]*+|/\*(?!M?!).*?(?:\*/|\Z)|(?P<tag>\$\w*+\$).*?(?:(?P=tag)|\Z)",
    re.DOTALL,
)
_FIRST_WORD = re.compile(r"[\s(\ufeff]*+(\w*)")
_ENDING = r"(?:commit|abort|rollback\b(?!\s+(?:(?:work|transaction)\s+)?to\b)|prepare\s+transaction)\b"
_ENDS = re.compile(
    rf"(?:\A|;)\s*+{_ENDING}|\A\s*+(?:end|xa)\b|\A(?!\s*+(?:create|begin)\b).*;\s*+end\b", re.DOTALL
)
_BEGINS = re.compile(
    r"\s*(?:begin|start\s+transaction)(?:\s+(?:deferred|immediate|exclusive|work|transaction))*[\s;]*"
)
_LOCKS = re.compile(
    r"\bfor\s+(?:no\s+key\s+|key\s+)?(?:update|share)\b|\block\s+in\s+share\b|\bpg_\w*xact_lock\w*"
)
_CHANGES = re.compile(r"\b(?:insert|update|delete|merge|into)\b|;\s*+\S")
_CALLED = re.compile(r"\b(\w++)\s*+\(")
_WORD = re.compile(r"\w+")
_TARGET = re.compile(r"\b(?:into|(?<!do )update|delete\s+from|table)\s+(?:(?:only|ignore)\s+)?([^\s(]+)")
_QUERIES = {"select", "with", "values", "table"}
_CONTROL = {"savepoint": Kind.SAVEPOINT, "release": Kind.RELEASE, "rollback": Kind.ROLLBACK_TO}
# Keywords, types and built-in functions that come before a bracket.
_HARMLESS = re.compile(
    r"""select|from|join|on|where|and|or|not|in|as|by|exists|any|all|some|using|values|over|filter|group|having
    |union|except|intersect|distinct|lateral|materialized|case|when|then|else|between|i?like|limit|offset|row
    |cast|convert|(?:var)?char|numeric|decimal|timestamp|interval|array(?:_agg|_length|_to_string)?|unnest
    |count|sum|min|max|avg|bool_and|bool_or|string_agg|group_concat|row_number|(?:dense_)?rank|lag|lead
    |coalesce|nullif|ifnull|if|greatest|least|abs|round|floor|ceil|ceiling|mod|power|random|rand|generate_series
    |lower|upper|(?:char_)?length|[lr]?trim|concat|concat_ws|substr|substring|replace|position|left|right|md5
    |now|date|date_(?:trunc|part|add|sub|format)|extract|age|timezone|utc_timestamp|clock_timestamp
    |to_(?:char|date|timestamp|jsonb?|tsvector|tsquery)|jsonb?_(?:agg|build_\w+|extract\w*|unquote|contains)
    |current_(?:setting|schema|database)|set_config|version|database|last_insert_id|nextval|gen_random_uuid""",
    re.VERBOSE,
)


def kind_of(sql: str) -> Kind:
    return _cached_kind(sql) if len(sql) <= _LONGEST_CACHED else _kind(sql)


def _code(sql: str) -> str:
    """Without strings and comments. A quoted name gets a mark, so that it is never a keyword."""
    return _NOT_CODE.sub(lambda part: f"{_QUOTED}{part[0][1:-1]}" if part["name"] else " ", sql).lower()


def _kind(sql: str) -> Kind:
    code = _code(sql)
    if _ENDS.search(code):
        return Kind.END
    if _BEGINS.fullmatch(code):
        return Kind.BEGIN
    first = _FIRST_WORD.findall(code)[0]
    if first in _CONTROL and ";" not in code.rstrip("; \t\r\n"):
        return _CONTROL[first]
    code, locks = _LOCKS.subn(" ", code)
    if _CHANGES.search(code):
        return Kind.WRITE
    if first in _QUERIES:
        called = set(_CALLED.findall(code))
        if not all(map(_HARMLESS.fullmatch, called)):
            return Kind.CALL
        return Kind.LOCK if locks else Kind.SETTING if "set_config" in called else Kind.READ
    if first in ("show", "describe", "explain", "pragma"):
        return Kind.READ
    return {"set": Kind.SETTING, "reset": Kind.SETTING, "lock": Kind.LOCK}.get(first, Kind.WRITE)


_cached_kind = lru_cache(2048)(_kind)


def savepoint_name(sql: str) -> str:
    return _words(_code(sql))[-1]


def _words(code: str) -> list[str]:
    return _WORD.findall(code.replace(_QUOTED, ""))


@lru_cache(256)
def tables_written(sql: str) -> frozenset[str]:
    return frozenset(word for target in _TARGET.findall(_code(sql)) for word in _words(target)[-1:])


def depends_on(sql: str, tables: Collection[str]) -> bool:
    """Whether what this write does could depend on the rows now in `tables`."""
    words = _words(_code(sql))
    if words[:2] == ["insert", "into"] and not {"conflict", "duplicate"}.intersection(words):
        del words[: words.index("select") if "select" in words else len(words)]
    return any(word in tables for word in words)
