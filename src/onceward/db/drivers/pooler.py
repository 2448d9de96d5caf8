"""Keeps prepared statements off connections that go through a pooler such as PgBouncer.

In transaction mode the next transaction gets another server session, where the statement's name is unknown
or, worse, stands for another client's statement. A pooler shows by the process id that it makes up.
"""

from collections.abc import Callable
from inspect import isawaitable
from typing import Any
from weakref import WeakSet

IS_DIRECT = "SELECT 1 WHERE pg_backend_pid() = {:d}"
_ASKED: WeakSet[Any] = WeakSet()


async def adapt_asyncpg(connection: Any) -> None:
    """Asks once for each connection. Behind a pooler it is as if opened with `statement_cache_size=0`."""
    if connection in _ASKED or not connection._stmt_cache_enabled:
        return
    if await connection.execute(IS_DIRECT.format(connection.get_server_pid())) == "SELECT 0":
        connection._stmt_cache_enabled = False
        connection._stmt_cache.set_max_size(0)
    _ASKED.add(connection)


async def adapt_psycopg(connection: Any, cursor: Callable[[], Any]) -> None:
    """Likewise with `prepare_threshold=None`. The connection must be in autocommit or in a transaction."""
    if connection in _ASKED or connection.prepare_threshold is None:
        return
    asking = cursor().execute(IS_DIRECT.format(connection.pgconn.backend_pid), prepare=False)
    if isawaitable(asking):
        await asking
    if not cursor().rowcount:
        connection.prepare_threshold = None
    _ASKED.add(connection)
