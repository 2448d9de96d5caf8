"""uvicorn's HTTP/1.1, with bounded memory, offers to upgrade declined, and errors as problem documents."""

import asyncio
from http import HTTPStatus
from typing import Any, ClassVar

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from onceward import InvalidRequest, OncewardError, Unavailable
from onceward.ledger.problems import HeadTooLarge
from onceward.ledger.settings import MAX_HEAD_BYTES
from onceward.web import problem_answer

MAX_CONNECTIONS = 10_000
MAX_SLOW_READERS = 256


class Protocol(HttpToolsProtocol):
    _head_bytes = 0
    _answering: RequestResponseCycle | None = None
    _slow_readers: ClassVar[dict[Protocol, None]] = {}  # the one that has kept us waiting longest is first

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._excess = len(self.connections) > MAX_CONNECTIONS
        self._close_if_silent()

    def _close_if_silent(self) -> None:
        """uvicorn does so only after an answer, so clients that vanished would use the connections up."""
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._slow_readers[self] = None
        if len(self._slow_readers) > MAX_SLOW_READERS:
            del self._slow_readers[slowest := next(iter(self._slow_readers))]
            slowest.transport.abort()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._slow_readers.pop(self, None)

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        if self._excess:
            self._refuse(Unavailable("Too many connections are open. Retry under the same key."))
            return
        scope = self.scope
        try:
            while rest := self._parse(data):
                data = rest
        except HttpParserError:
            self._refuse(
                InvalidRequest("This is not valid HTTP. Look for a control character or a stray space.")
            )
            return
        # Only what lies wholly inside one head counts, so a shorter head is never refused.
        in_one_head = self.scope is scope and (self.cycle is None or self.cycle.scope is not scope)
        self._head_bytes = self._head_bytes + len(data) if in_one_head else 0
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(HeadTooLarge(f"The path and headers are over {MAX_HEAD_BYTES} bytes. Send less."))
        elif self.cycle is None or self.cycle.response_complete:
            self._close_if_silent()

    def _parse(self, data: bytes | memoryview) -> bytes | None:
        """The parser drops the body of a request that offers HTTP/2, as Java's client does by default.

        Gives such a request without its offer, to be parsed again.
        """
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            method, version = self.parser.get_method(), self.parser.get_http_version()
            if method == b"CONNECT":
                raise HttpParserError from None
            self.parser = HttpRequestParser(self)
            lines = [b"%b %b HTTP/%b" % (method, self.url, version.encode())]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return None

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._answering:  # of pipelined requests, uvicorn tells only the last
            self._answering.disconnected, self._answering = True, None
        super().connection_lost(exc)
        self._slow_readers.pop(self, None)
        self._unset_keepalive_if_required()  # after a reset, the timer would keep all this in memory

    def _should_upgrade(self) -> bool:
        return True  # so that uvicorn starts nothing for the request with the offer

    def _refuse(self, error: OncewardError) -> None:
        answer = problem_answer(error)
        head = "".join(f"{name}: {value}\r\n" for name, value in [*answer.headers, ("connection", "close")])
        status = f"{answer.status} {HTTPStatus(answer.status).phrase}"
        self.transport.write(f"HTTP/1.1 {status}\r\n{head}\r\n".encode() + answer.body)
        self.transport.close()
