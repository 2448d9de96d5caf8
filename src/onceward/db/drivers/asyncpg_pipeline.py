"""Several statements in one round trip, with bound parameters, for which asyncpg has no interface.

Joining statements into one text would put response bodies into the server's error log. Instead, these
messages of PostgreSQL's extended protocol are written just ahead of an ordinary asyncpg query, and share
its Sync. The server runs them in order; after an error it skips the rest, and asyncpg raises that error.
None of them may return rows.
"""

import hashlib
import socket
import struct
from contextlib import suppress
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from onceward.core.ports import Params
from onceward.db.statements import numbered

_INT32 = struct.Struct("!i").pack
_BIGINT = struct.Struct("!iq").pack
_ARRAY_HEAD = struct.Struct("!5i").pack
_BYTEA_OID, _BIGINT_OID, _TEXT_OID = 17, 20, 25
_KNOWN: WeakKeyDictionary[Any, tuple[set[bytes], socket.socket | None]] = WeakKeyDictionary()
_MORE = getattr(socket, "MSG_MORE", 0)


def _message(kind: bytes, body: bytes) -> bytes:
    return kind + _INT32(len(body) + 4) + body


def _parse(name: bytes, sql: str) -> bytes:
    return _message(b"P", b"%b\0%b\0\0\0" % (name, sql.encode()))


def _bind_head(name: bytes, count: int) -> bytes:
    return b"\0%b\0" % name + struct.pack("!hhh", 1, 1, count)  # every parameter is binary


_EXECUTE = _message(b"E", b"\0" + _INT32(0))


@lru_cache(32)
def command(sql: str) -> bytes:
    """A statement without parameters."""
    return _parse(b"", sql) + _message(b"B", _bind_head(b"", 0) + b"\0\0") + _EXECUTE


@lru_cache(32)
def _describe(sql: str) -> tuple[bytes, bytes, bytes, tuple[str, ...]]:
    text, parameters = numbered(sql)
    name = b"onceward_" + hashlib.sha256(text.encode()).hexdigest()[:16].encode()
    # Closing first is harmless, and a failed round trip leaves it unknown whether the name is taken.
    prepare = _message(b"C", b"S%b\0" % name) + _parse(name, text)
    return name, prepare, _bind_head(name, len(parameters)), parameters


def _array(values: list[Any]) -> bytes:
    """In the binary format: one dimension, not empty, and no NULL."""
    if isinstance(values[0], int):
        return _ARRAY_HEAD(1, 0, _BIGINT_OID, len(values), 1) + b"".join([_BIGINT(8, n) for n in values])
    oid = _BYTEA_OID
    if isinstance(values[0], str):
        oid, values = _TEXT_OID, [text.encode() for text in values]
    return _ARRAY_HEAD(1, 0, oid, len(values), 1) + b"".join([_INT32(len(data)) + data for data in values])


class _Borrowed(socket.socket):
    """The transport's own descriptor, which stays the transport's to close."""

    def __del__(self) -> None:
        self.detach()


def _plain_socket(transport: Any) -> socket.socket | None:
    if not _MORE or transport.is_closing() or transport.get_extra_info("ssl_object"):
        return None
    own = transport.get_extra_info("socket")
    return _Borrowed(own.family, own.type | socket.SOCK_NONBLOCK, own.proto, own.fileno())


class Pipeline:
    """For one connection. Parameters are text, bytea, bigint or lists of them; the SQL must cast them so."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        if (known := _KNOWN.get(connection)) is None:
            known = _KNOWN[connection] = set(), _plain_socket(connection._transport)
        self._prepared, self._socket = known

    def usable(self) -> bool:
        """Not behind a pooler without prepared statements, nor while asyncpg expects other replies."""
        connection = self._connection
        busy = connection._stmt_exclusive_section._acquired or connection._protocol._is_cancelling()
        return bool(connection._stmt_cache_enabled) and not busy

    def statement(self, sql: str, params: Params) -> bytes:
        name, prepare, head, parameters = _describe(sql)
        parts = [head]
        for parameter in parameters:
            value = params[parameter]
            if isinstance(value, int):
                parts.append(_BIGINT(8, value))
            else:
                data = value.encode() if isinstance(value, str) else value
                if isinstance(data, list):
                    data = _array(data)
                parts += (_INT32(len(data)), data)
        parts.append(b"\0\0")
        messages = _message(b"B", b"".join(parts)) + _EXECUTE
        if name in self._prepared:
            return messages
        self._prepared.add(name)
        return prepare + messages

    async def send(self, messages: bytes, query: str, *args: Any) -> Any:
        """Run `messages` and then `query`, whose rows it gives."""
        connection, transport = self._connection, self._connection._transport
        try:
            if self._socket and not (transport.is_closing() or transport.get_write_buffer_size()):
                # The kernel holds these back for asyncpg's own write, so the server wakes only once.
                with suppress(OSError):
                    messages = messages[self._socket.send(messages, _MORE) :]
            transport.write(messages)
            return await connection.fetch(query, *args)
        except BaseException:
            self._prepared.clear()
            raise
