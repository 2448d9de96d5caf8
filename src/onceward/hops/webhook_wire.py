"""POSTs to one URL over kept HTTP/1.1 connections, reading only the status and Retry-After.

A general client spends several times longer on a request than the service spends on a transfer, so a relay
built on one falls behind.
"""

import asyncio
import time
from collections.abc import Mapping

import httptools
import httpx

from onceward.hops.events import SendFailed

MAX_ANSWER_BYTES = 1 << 16

_BODY_WAIT_S = 1.0  # after the status, for the sake of keeping the connection
_MAX_IDLE_S = 4.0  # below the 5 s after which several servers close


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, open_ones: set[_Connection]) -> None:
        self._open_ones = open_ones
        self._parser = httptools.HttpResponseParser(self)
        self._answered: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._received = self.status = 0
        self.retry_after = ""
        self.reusable = False
        self.idle_since_s = 0.0

    def send(self, request: bytes) -> asyncio.Future[None]:
        self._received = self.status = 0
        self.retry_after, self.reusable = "", False
        self._answered = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._answered

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]
        self._open_ones.add(self)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._answered is None:  # it would be taken for the answer to the next event
            return self.abort()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            return self.abort()
        if self._received > MAX_ANSWER_BYTES:
            return self.abort()
        if self.status and self._answered and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_BODY_WAIT_S, self.abort)
        return None

    def on_message_begin(self) -> None:
        if self._answered is None:
            raise ValueError("A second answer to one request.")
        self.retry_after = ""  # an interim answer's is not the final one's

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"retry-after":
            self.retry_after = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status

    def on_message_complete(self) -> None:
        if self.status:
            self._end(reusable=self._parser.should_keep_alive())

    def connection_lost(self, error: Exception | None) -> None:
        self._open_ones.discard(self)
        self._end(reusable=False)

    def abort(self) -> None:
        self._end(reusable=False)
        self.transport.abort()

    def _end(self, *, reusable: bool) -> None:
        answered, timer, self._answered, self._timer = self._answered, self._timer, None, None
        self.reusable = reusable
        if timer:
            timer.cancel()
        if answered and not answered.done():
            answered.set_result(None)


class Poster:
    def __init__(self, url: httpx.URL) -> None:
        self._tls = httpx.create_ssl_context() if url.scheme == "https" else None
        self._host, self._port = url.raw_host.decode(), url.port or (443 if self._tls else 80)
        self._head = b"POST %b HTTP/1.1\r\nHost: %b\r\n" % (url.raw_path, url.netloc)
        self._open: set[_Connection] = set()
        self._idle: list[_Connection] = []

    async def post(self, headers: Mapping[str, str], body: bytes) -> tuple[int, str]:
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()]).encode()
        connection = self._reuse() or await self._connect()
        try:
            await connection.send(b"%b%bContent-Length: %d\r\n\r\n%b" % (self._head, lines, len(body), body))
        finally:
            if connection.reusable and not connection.transport.get_write_buffer_size():
                connection.idle_since_s = time.monotonic()
                self._idle.append(connection)
            else:
                connection.abort()
        if not connection.status:
            raise SendFailed("The receiver closed the connection, or its answer was not HTTP.")
        return connection.status, connection.retry_after

    def _reuse(self) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.reusable and time.monotonic() < connection.idle_since_s + _MAX_IDLE_S:
                return connection
            connection.abort()
        return None

    async def _connect(self) -> _Connection:
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: _Connection(self._open), self._host, self._port, ssl=self._tls
        )
        return connection

    async def close(self) -> None:
        self._idle.clear()
        for connection in tuple(self._open):
            connection.abort()
        await asyncio.sleep(0)  # the loop closes their sockets
