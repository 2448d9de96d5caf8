"""Several statements in one round trip, with bound parameters, for which asyncpg has no interface.

Joining statements into one text would put response bodies into the server's error log. Instead, these
messages of PostgreSQL's extended protocol are written just ahead of an ordinary asyncpg query, and share
its Sync. The server runs them in order; after an error it skips the rest, and asyncpg raises that error.
None of them may return rows.
"""

import hashlib
import socket
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from asyncpg.connection import _Callback  # type: ignore[attr-defined]

from onceward.core.ports import Params
from onceward.db.drivers.binary import INT32, encode, sized
from onceward.db.statements import numbered

PIPELINES: WeakKeyDictionary[Any, Pipeline] = WeakKeyDictionary()  # by connection

_MORE = getattr(socket, "MSG_MORE", 0)


def _message(kind: bytes, body: bytes) -> bytes:
    return kind + INT32(len(body) + 4) + body


_EXECUTE = _message(b"E", b"\0" + INT32(0))


def _prepare_and_bind(sql: str) -> tuple[bytes, bytes]:
    """The messages that prepare it, and the start of one that binds it."""
    text, parameters = numbered(sql)
    name = f"onceward_{hashlib.sha256(text.encode()).hexdigest()[:16]}_{text.split()[0]}".encode()
    # Closing first is harmless, and a failed round trip leaves it unknown whether the name is taken.
    prepare = _message(b"C", b"S%b\0" % name) + _message(b"P", b"%b\0%b\0\0\0" % (name, text.encode()))
    return prepare, b"\0%b\0" % name + struct.pack("!hhh", 1, 1, len(parameters))


def _bind_and_execute(start: bytes, values: bytes = b"") -> bytes:
    return b"B%b%b%b\0\0%b" % (INT32(len(start) + len(values) + 6), start, values, _EXECUTE)


_command = lru_cache(32)(_bind_and_execute)
_PREPARE_COMMIT, _BIND_COMMIT = _prepare_and_bind("COMMIT")
COMMIT = _bind_and_execute(_BIND_COMMIT)


class _Borrowed(socket.socket):
    """The transport's own descriptor, which stays the transport's to close."""

    def __del__(self) -> None:
        self.detach()


def _plain_socket(transport: Any) -> socket.socket | None:
    if not _MORE or transport.is_closing() or transport.get_extra_info("ssl_object"):
        return None
    own = transport.get_extra_info("socket")
    return _Borrowed(own.family, own.type | socket.SOCK_NONBLOCK, own.proto, own.fileno())


def usable(connection: Any) -> bool:
    """Not behind a pooler without prepared statements, nor while asyncpg expects other replies."""
    busy = connection._stmt_exclusive_section._acquired or connection._protocol._is_cancelling()
    return connection._stmt_cache_enabled and not busy


class Pipeline:
    """For one connection, which it must not keep alive."""

    def __init__(self, connection: Any) -> None:
        self._socket = _plain_socket(connection._transport)
        self._prepared: dict[str, bytes] = {}  # how the binding of each starts
        self._statements: dict[str, Any] = {}  # asyncpg's own, whose cache takes longer to ask
        sources: list[str | None] = []
        self.notice_sources = sources
        self.listener = _Callback(lambda _, notice: sources.append(notice.server_source_function), False)

    async def send(
        self, connection: Any, sql: str, params: Params, query: str, args: Sequence[Any], between: bytes = b""
    ) -> Any:
        """Run `sql`, any messages `between`, and then any `query`, whose rows it gives."""
        transport, messages = connection._transport, b""
        try:
            if sql not in self._prepared:
                messages, self._prepared[sql] = _prepare_and_bind(sql)
                messages += _PREPARE_COMMIT
            if params:  # asyncpg allows no other encoding
                messages += _bind_and_execute(self._prepared[sql], sized(encode(sql, params, "utf-8")))
            else:
                messages += _command(self._prepared[sql])
            messages += between
            if self._socket and not (transport.is_closing() or transport.get_write_buffer_size()):
                try:  # noqa: SIM105
                    # The kernel holds these back for asyncpg's own write, so the server wakes only once.
                    messages = messages[self._socket.send(messages, _MORE) :]
                except OSError:
                    pass  # the transport's write will tell
            if messages:
                transport.write(messages)
            if not query:  # the cheapest exchange that ends with a Sync
                return await connection._protocol.close_portal("", None)
            statement = self._statements.get(query)
            if statement is None or statement.closed or not statement.name:  # an unnamed one does not last
                statement = self._statements[query] = await connection._get_statement(query, None)
            return await connection._protocol.bind_execute(statement, args, "", 0, False, None)
        except BaseException:
            self._prepared.clear()
            self._statements.clear()
            raise
