"""Sends several statements to PostgreSQL in one round trip, without the cost of psycopg's cursors."""

from collections.abc import Generator, Sequence
from itertools import count
from types import CoroutineType
from typing import Any

from psycopg import errors, generators
from psycopg._preparing import PrepareManager
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.waiting import Wait

from onceward.core.ports import Statement
from onceward.db.drivers.binary import encode
from onceward.db.statements import numbered

_UNKNOWN_STATEMENT = "26000"
_SERIALS = count()  # after a failed round trip, it is unknown whether a name is taken
_OK, _FAILED, _READABLE = int(ExecStatus.COMMAND_OK), int(ExecStatus.FATAL_ERROR), Wait.R
_IDLE, _IN_ERROR = int(TransactionStatus.IDLE), int(TransactionStatus.INERROR)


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
        waiting = raw.wait(_converse(raw, statements))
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
            if result is results[0] and raw.pgconn.transaction_status == _IDLE:  # nothing has run
                return await run(raw, statements)
            raise errors.SerializationFailure("A prepared statement was dropped.")
    return results


def _converse(raw: Any, statements: Sequence[Statement]) -> Generator[Any, Any, list[Any]]:
    libpq, manager = raw.pgconn, raw._prepared
    names = None if manager._to_flush else manager.ours  # psycopg may be about to drop them all
    had_failed = libpq.transaction_status == _IN_ERROR
    expected: list[tuple[str, bytes] | None] = []  # for each result, what it prepares
    libpq.enter_pipeline_mode()
    for sql, params in statements:
        values = encode(sql, params, libpq._encoding) if params else None
        binary = values and [1] * len(values)
        if names is None:
            libpq.send_query_params(numbered(sql)[0].encode(), values, None, binary)
        elif sql in names:
            libpq.send_query_prepared(names[sql], values, binary)
        else:
            name = f"onceward_{next(_SERIALS)}_{sql.split()[0]}".encode()
            libpq.send_prepare(name, numbered(sql)[0].encode())
            libpq.send_query_prepared(name, values, binary)
            expected.append((sql, name))
        expected.append(None)
    libpq.pipeline_sync()
    # psycopg's `send` and `is_busy` give up the GIL, and its `fetch_many` does four times for each result.
    if libpq.flush():
        yield from generators.send(libpq)
    elif (yield _READABLE):  # the sync's result, at least, is still to come
        libpq.consume_input()
    results = []
    for prepared in (*expected, None):  # the last is the sync's
        while libpq.is_busy():
            if (yield _READABLE):
                libpq.consume_input()
        if (result := libpq.get_result()) is None:
            raise errors.OperationalError("The connection was lost.")
        libpq.get_result()  # the None that follows each, for which it never waits
        if prepared and names is not None and result.status == _OK:
            names[prepared[0]] = prepared[1]
        else:
            results.append(result)
    libpq.exit_pipeline_mode()
    # psycopg 3.3.6 counts on a rollback to forget statements that an error kept it from preparing.
    if had_failed and libpq.transaction_status != _IN_ERROR and manager.clear():
        yield from manager.maintain_gen(raw)
    return results[:-1]
