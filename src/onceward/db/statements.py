"""Reads the `.sql` files, and respells their `:name` parameters for each driver."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, ClassVar

from msgspec.structs import asdict

from onceward.core.ports import Dialect, Params
from onceward.core.records import Claim

STATEMENT_BYTES = 1 << 20  # of rows; escaping may double it, and MySQL servers accept 16 MiB or more

_NAMED = re.compile(r"^-- name: (\w+)\n", re.MULTILINE)
_COMMENT = re.compile(r"^\s*--.*\n", re.MULTILINE)
_MACRO = re.compile(r"\{(\w+)\}")
_PARAMETER = re.compile(r"(?<![:\w]):([a-z_]\w*)")


class SqlDialect(Dialect):
    """Statements come from sql/<folder>/<topic>.sql. One in a later folder replaces an earlier one."""

    folders: ClassVar[tuple[str, ...]]
    macros: ClassVar[Mapping[str, str]]  # {now_ms} is the database's clock; also {for_update}, {skip_locked}

    def queries(self, topic: str) -> Mapping[str, str]:
        return _load(type(self), topic)


@cache
def _load(dialect: type[SqlDialect], topic: str) -> dict[str, str]:
    statements = {}
    for folder in dialect.folders:
        file = files("onceward.db") / "sql" / folder / f"{topic}.sql"
        if file.is_file():
            parts = _NAMED.split(file.read_text("utf-8"))[1:]
            for name, text in zip(parts[::2], parts[1::2], strict=True):
                sql = _COMMENT.sub("", text).strip().removesuffix(";")
                statements[name] = _MACRO.sub(lambda macro: dialect.macros[macro[1]], sql)
    return statements


def record_params(claim: Claim, result: bytes) -> dict[str, Any]:
    return dict(asdict(claim), result=result)


def repeated(fragment: str, separator: str, rows: Iterable[Params]) -> tuple[str, dict[str, Any]]:
    """`fragment` once for each row, and the parameters of them all, for servers that take no arrays."""
    fragments, params = [], {}
    for number, row in enumerate(rows):
        text, names = _suffixed(fragment, number)
        fragments.append(text)
        params.update({f"{name}_{number}": row[name] for name in names})
    return separator.join(fragments), params


def chunks[T](rows: Sequence[T], size_of: Callable[[T], int], overhead_bytes: int) -> Iterator[Sequence[T]]:
    """Runs of rows that each fit in one statement. A row that is too large by itself goes alone."""
    start = size = 0
    for position, row in enumerate(rows):
        row_bytes = size_of(row)
        if size and size + row_bytes > STATEMENT_BYTES:
            yield rows[start:position]
            start, size = position, 0
        size += row_bytes + overhead_bytes
    if rows:
        yield rows[start:]


@lru_cache(4096)
def _suffixed(fragment: str, number: int) -> tuple[str, list[str]]:
    return _PARAMETER.sub(rf":\1_{number}", fragment), _PARAMETER.findall(fragment)


@lru_cache(512)
def numbered(sql: str) -> tuple[str, tuple[str, ...]]:
    """The statement with $1, $2..., and the names in that order."""
    names = tuple(dict.fromkeys(_PARAMETER.findall(sql)))
    return _PARAMETER.sub(lambda name: f"${names.index(name[1]) + 1}", sql), names


@lru_cache(512)
def pyformat(sql: str) -> str:
    """The statement with %(name)s."""
    return _PARAMETER.sub(r"%(\1)s", sql.replace("%", "%%"))
