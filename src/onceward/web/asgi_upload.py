"""Reads a request's body that is large, or comes in parts, within the memory that its caller may hold."""

from onceward.core.errors import Unavailable
from onceward.core.http import Route
from onceward.core.runner import ASYNC
from onceward.core.store import Store
from onceward.web.asgi_messages import Message, Receive

# The queues bound how many of these wait, and a server buffers as much for any connection.
SMALL_BODY_BYTES = 32 << 10
_SILENT_UPLOAD_S = 60


class ClientGone(Exception):
    """The client left before its request was whole."""


class Upload:
    """Equal `line`s share an allowance. Always `close`, once the body is no longer held."""

    def __init__(self, store: Store, route: Route, line: str, receive: Receive) -> None:
        self._store, self._route, self._line, self._receive = store, route, line, receive
        self._held_bytes = 0

    async def read(self, message: Message) -> bytes:
        """The body that starts with `message`."""
        chunks, size_bytes = [], 0
        while message["type"] == "http.request":
            chunks.append(message.get("body", b""))
            size_bytes += len(chunks[-1])
            self._route.check_body_size(size_bytes)
            if size_bytes > SMALL_BODY_BYTES:
                self._hold(size_bytes)
            if not message.get("more_body", False):
                return b"".join(chunks)
            message = await (self._receive_soon() if self._held_bytes else self._receive())
        raise ClientGone

    async def _receive_soon(self) -> Message:
        """A client that vanished in mid-upload must not keep its allowance."""
        try:
            with ASYNC.limit(_SILENT_UPLOAD_S):
                return await self._receive()
        except TimeoutError:
            raise Unavailable("The body stopped coming. Nothing changed; send it again.") from None

    def _hold(self, size_bytes: int) -> None:
        try:
            self._store.bodies.grow(self._line, self._held_bytes, size_bytes)
        except Unavailable:
            self._store.counts["overloads"] += 1
            raise
        self._held_bytes = size_bytes

    def close(self) -> None:
        if self._held_bytes:
            self._store.bodies.release(self._line, self._held_bytes)
