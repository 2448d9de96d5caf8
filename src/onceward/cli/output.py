"""Prints tables, JSON and progress. What users wrote is escaped, so it cannot steer a terminal."""

import json
import re
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Self

import click
import msgspec

Row = Mapping[str, Any]

_MEASURED_ROWS = 1000  # these set a table's widths; later rows are printed as they come
_WIDEST_PADDING = 48
_PROGRESS_AFTER_S = 1.0
_PROGRESS_EVERY_S = {True: 0.2, False: 10.0}  # on a terminal, and in a log
_AMBIGUOUS = re.compile(r'-?\Z|[ "]|.*(  | \Z)', re.DOTALL)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def escaped(text: str) -> str:
    """`text` on one line. If it could be misread, it is quoted as a JSON string."""
    if text.isprintable() and not _AMBIGUOUS.match(text):
        return text
    return _printable(json.dumps(text, ensure_ascii=False))


def _printable(quoted: str) -> str:
    if quoted.isprintable():
        return quoted
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in quoted)


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return escaped(value)
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")
    return _json(value)


def _json(value: Any) -> str:
    """Times are RFC 3339, and bytes are base64."""
    return _printable(msgspec.json.encode(value).decode())


def print_one(row: Row, *, as_json: bool) -> None:
    """One object, or one line for each of its fields."""
    if as_json:
        click.echo(_json(row))
        return
    width = max(map(len, row))
    for name, value in row.items():
        click.echo(f"{name:{width}}  {_cell(value)}")


class Listing:
    """A table or a JSON array of any length, printed in bounded memory. Use it in a `with` block.

    An error leaves the array unclosed, so that no program takes part of a list for the whole.
    """

    def __init__(self, columns: Sequence[str], *, as_json: bool, empty: str) -> None:
        self._columns, self._as_json, self._empty = columns, as_json, empty
        self._waiting: list[list[str]] = []
        self._layout = ""
        self.count = 0

    def add(self, row: Row) -> None:
        self.count += 1
        if self._as_json:
            chosen = {name: row[name] for name in self._columns}
            sys.stdout.write(("[\n" if self.count == 1 else ",\n") + _json(chosen))
            return
        self._waiting.append([_cell(row[name]) for name in self._columns])
        if len(self._waiting) >= _MEASURED_ROWS:
            self._print_waiting()

    def _print_waiting(self) -> None:
        lines, self._waiting = self._waiting, []
        if not self._layout:
            lines.insert(0, [name.upper() for name in self._columns])
            widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*lines, strict=True)]
            self._layout = "".join(f"{{:{width}}}  " for width in widths[:-1]) + "{}\n"
        click.echo("".join(self._layout.format(*line) for line in lines), nl=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._waiting and not isinstance(error, BrokenPipeError):
            self._print_waiting()
        if error is None and self._as_json:
            click.echo("\n]" if self.count else "[]")
        elif error is None and not self.count:
            click.echo(self._empty, err=True)


class Progress:
    """Call it with a running count. It reports on standard error, once the work has proved to be slow."""

    def __init__(self, what: str) -> None:
        self._what, self._live = what, sys.stderr.isatty()
        self._due_s = time.monotonic() + _PROGRESS_AFTER_S
        self._shown = False

    def __call__(self, count: int) -> None:
        now_s = time.monotonic()
        if now_s >= self._due_s:
            self._due_s, self._shown = now_s + _PROGRESS_EVERY_S[self._live], True
            click.echo(
                ("\r" if self._live else "") + f"{count:,} {self._what}...", nl=not self._live, err=True
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        if self._live and self._shown:
            click.echo("\r\x1b[K", nl=False, err=True)
