"""Sends several statements to PostgreSQL in one round trip, without the cost of psycopg's cursors."""

from collections.abc import Generator, Sequence
from types import CoroutineType
from typing import Any

from psycopg import errors, generators
from psycopg.pq import ExecStatus

from onceward.core.ports import Params
from onceward.db.statements import numbered

Statement = tuple[str, Params | None]

_UNKNOWN_STATEMENT = "26000"


class Pipeline:
    """One that `prepares` belongs to one connection, which it must not keep alive.

    That connection must prepare nothing itself: after a rollback, psycopg would drop ours with its own.
    """

    def __init__(self, *, prepares: bool) -> None:
        self._prepares = prepares
        self._names: dict[str, bytes] = {}

    async def run(self, raw: Any, statements: Sequence[Statement]) -> list[Any]:
        """Gives libpq's result for each. After an error, which it raises, the server skips the rest."""
        try:
            waiting = raw.wait(self._converse(raw.pgconn, statements, raw.pgconn._encoding))
            results: list[Any] = await waiting if type(waiting) is CoroutineType else waiting
        except BaseException:
            raw.pgconn.finish()  # in mid-conversation, nothing else can use it
            raise
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                error = errors.error_from_result(result)
                if error.sqlstate != _UNKNOWN_STATEMENT:
                    raise error
                self._prepares = False  # someone ran DISCARD ALL, and may do so again
                raise errors.SerializationFailure("A prepared statement was dropped.")
        return results

    def _converse(
        self, libpq: Any, statements: Sequence[Statement], encoding: str
    ) -> Generator[Any, Any, list[Any]]:
        for sql, params in statements:
            if params and self._prepares and sql not in self._names:
                yield from self._prepare(libpq, sql)
        libpq.enter_pipeline_mode()
        for sql, params in statements:
            self._send(libpq, sql, params, encoding)
        libpq.pipeline_sync()
        yield from generators.send(libpq)
        results = []
        for _ in statements:
            results += yield from generators.fetch_many(libpq)
        yield from generators.fetch_many(libpq)  # the sync's
        libpq.exit_pipeline_mode()
        return results

    def _prepare(self, libpq: Any, sql: str) -> Generator[Any, Any, None]:
        """If this fails, the statement goes unprepared, and reports the error itself."""
        name = f"onceward_{len(self._names)}".encode()
        libpq.send_prepare(name, numbered(sql)[0].encode())
        (result,) = yield from generators.execute(libpq)
        if result.status == ExecStatus.COMMAND_OK:
            self._names[sql] = name

    def _send(self, libpq: Any, sql: str, params: Params | None, encoding: str) -> None:
        if not params:
            libpq.send_query_params(sql.encode(), None)
            return
        text, names = numbered(sql)
        values = [params[name] for name in names]
        formats = [int(type(value) is bytes) for value in values]
        encoded = [
            value if value is None or type(value) is bytes else str(value).encode(encoding)
            for value in values
        ]
        if self._prepares and sql in self._names:
            libpq.send_query_prepared(self._names[sql], encoded, formats)
        else:
            libpq.send_query_params(text.encode(), encoded, None, formats)
