"""Sends several statements to PostgreSQL in one round trip, without the cost of psycopg's cursors."""

from collections.abc import Generator, Sequence
from itertools import count
from types import CoroutineType
from typing import Any

from psycopg import errors, generators
from psycopg._preparing import PrepareManager
from psycopg.pq import ExecStatus
from psycopg.waiting import Wait

from onceward.core.ports import Statement
from onceward.db.drivers.binary import encoders
from onceward.db.statements import numbered

_UNKNOWN_STATEMENT = "26000"
_SERIALS = count()  # after a failed round trip, it is unknown whether a name is taken
_OK, _FAILED, _READABLE = int(ExecStatus.COMMAND_OK), int(ExecStatus.FATAL_ERROR), Wait.R


class _Prepared(PrepareManager):
    """After a rollback, psycopg drops our prepared statements along with its own, if it has any."""

    ours: dict[str, bytes] | None  # their names, or None if there must be none

    def clear(self) -> bool:
        if (dropped := super().clear()) and self.ours:
            self.ours.clear()
        return dropped


def is_ready(raw: Any) -> bool:
    return type(raw._prepared) is _Prepared


def make_ready(raw: Any, *, prepares: bool) -> None:
    raw._prepared.__class__ = _Prepared
    raw._prepared.ours = {} if prepares else None


async def run(raw: Any, statements: Sequence[Statement]) -> list[Any]:
    """Gives libpq's result for each. After an error, which it raises, the server skips the rest."""
    try:
        waiting = raw.wait(_converse(raw.pgconn, statements, raw._prepared.ours))
        results: list[Any] = await waiting if type(waiting) is CoroutineType else waiting
    except BaseException:
        raw.pgconn.finish()  # in mid-conversation, nothing else can use it
        raise
    for result in results:
        if result.status == _FAILED:
            error = errors.error_from_result(result)
            if error.sqlstate != _UNKNOWN_STATEMENT:
                raise error
            raw._prepared.ours = None  # someone ran DISCARD ALL, and may do so again
            raise errors.SerializationFailure("A prepared statement was dropped.")
    return results


def _converse(
    libpq: Any, statements: Sequence[Statement], names: dict[str, bytes] | None
) -> Generator[Any, Any, list[Any]]:
    by_type = encoders(libpq._encoding)
    preparing: dict[int, tuple[str, bytes]] = {}  # by the position of its result
    libpq.enter_pipeline_mode()
    for position, (sql, params) in enumerate(statements):
        text, parameters = numbered(sql)
        values = params and [by_type[type(value)](value) for value in map(params.__getitem__, parameters)]
        binary = [1] * len(values)
        if names is None:
            libpq.send_query_params(text.encode(), values or None, None, binary)
            continue
        if (name := names.get(sql)) is None:
            name = f"onceward_{text.split()[0]}_{next(_SERIALS)}".encode()
            preparing[position + len(preparing)] = sql, name
            libpq.send_prepare(name, text.encode())
        libpq.send_query_prepared(name, values or None, binary)
    libpq.pipeline_sync()
    yield from generators.send(libpq)

    # Not psycopg's fetch_many, which gives up the GIL four times for each result.
    results = []
    for _ in range(len(statements) + len(preparing) + 1):
        while libpq.is_busy():
            if (yield _READABLE):
                libpq.consume_input()
        if (result := libpq.get_result()) is None:
            raise errors.OperationalError("The connection was lost.")
        results.append(result)
        libpq.get_result()  # the None that follows each, for which it never waits
    libpq.exit_pipeline_mode()

    for position in reversed(preparing):
        if names is not None and results[position].status == _OK:
            sql, names[sql] = preparing[position]
            del results[position]
    return results[:-1]
