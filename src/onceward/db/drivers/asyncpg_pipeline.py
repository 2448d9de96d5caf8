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
from contextlib import suppress
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from onceward.core.ports import Params, Statement
from onceward.db.drivers.binary import INT32, encode, sized
from onceward.db.statements import numbered

PIPELINES: WeakKeyDictionary[Any, "Pipeline"] = WeakKeyDictionary()  # by connection

_MORE = getattr(socket, "MSG_MORE", 0)
_WRITE_WILL_TELL = suppress(OSError)


def _message(kind: bytes, body: bytes) -> bytes:
    return kind + INT32(len(body) + 4) + body


_EXECUTE = _message(b"E", b"\0" + INT32(0))


@lru_cache(32)
def _describe(sql: str) -> tuple[bytes, bytes]:
    """The messages that prepare it, and the start of one that binds it."""
    text, parameters = numbered(sql)
    name = f"onceward_{hashlib.sha256(text.encode()).hexdigest()[:16]}_{text.split()[0]}".encode()
    # Closing first is harmless, and a failed round trip leaves it unknown whether the name is taken.
    prepare = _message(b"C", b"S%b\0" % name) + _message(b"P", b"%b\0%b\0\0\0" % (name, text.encode()))
    return prepare, b"\0%b\0" % name + struct.pack("!hhh", 1, 1, len(parameters))


def _bound(sql: str, params: Params) -> bytes:
    values = sized(encode(sql, params, "utf-8"))  # asyncpg allows no other
    return _message(b"B", b"%b%b\0\0" % (_describe(sql)[1], values)) + _EXECUTE


@lru_cache(32)
def _command(sql: str) -> bytes:
    return _bound(sql, {})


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
        self._prepared: set[str] = set()

    async def send(self, connection: Any, statements: Sequence[Statement], query: str, *args: Any) -> Any:
        """Run `statements` and then `query`, whose rows it gives."""
        transport, messages = connection._transport, b""
        try:
            for sql, params in statements:
                if sql not in self._prepared:
                    self._prepared.add(sql)
                    messages += _describe(sql)[0]
                messages += _bound(sql, params) if params else _command(sql)
            if self._socket and not (transport.is_closing() or transport.get_write_buffer_size()):
                # The kernel holds these back for asyncpg's own write, so the server wakes only once.
                with _WRITE_WILL_TELL:
                    messages = messages[self._socket.send(messages, _MORE) :]
            if messages:
                transport.write(messages)
            statement = await connection._get_statement(query, None)
            return await connection._protocol.bind_execute(statement, args, "", 0, False, None)
        except BaseException:
            self._prepared.clear()
            raise
