"""Transports for httpx."""

import ssl
import time
from collections.abc import AsyncIterator, Callable, Iterator, MutableMapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

import anyio
import httpx

from onceward.client.intent import SLOT, Intent
from onceward.client.origins import Origin
from onceward.client.retry import DEFAULT_DEADLINE_S, DEFAULT_MAX_BODY_BYTES, Origins, Read, Retrier
from onceward.client.rules import BROKEN, LOST, UNSENDABLE, UNSENT, Verdict
from onceward.core.errors import SetupError
from onceward.core.keys import KEY_HEADER
from onceward.core.runner import run_sync

# httpx's own timeouts name the phase that ran out, and so whether anything was sent. They get to fire first.
_GRACE_S = 0.25


class RetryTransport(httpx.BaseTransport):
    """Gives each unsafe request to `origins` a key, and retries it under that key until `deadline`.

    httpx does not pass a client's TLS and pool options on to it, and sends `proxy=` around it.
    For such a client, use `with_retries`.
    """

    def __init__(
        self,
        *,
        origins: Origins,
        deadline: float | timedelta = DEFAULT_DEADLINE_S,
        max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._retrier = Retrier(origins, deadline, max_body_bytes)
        if not isinstance(transport, httpx.BaseTransport | None):
            raise SetupError("transport= must be a sync transport. For async, use AsyncRetryTransport.")
        self._transport = transport or httpx.HTTPTransport()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return run_sync(self._retrier.send(_SyncExchange(request, self._transport)))

    def close(self) -> None:
        self._transport.close()


class AsyncRetryTransport(httpx.AsyncBaseTransport):
    """`RetryTransport` for `httpx.AsyncClient`."""

    def __init__(
        self,
        *,
        origins: Origins,
        deadline: float | timedelta = DEFAULT_DEADLINE_S,
        max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._retrier = Retrier(origins, deadline, max_body_bytes)
        if not isinstance(transport, httpx.AsyncBaseTransport | None):
            raise SetupError("transport= must be an async transport. For sync, use RetryTransport.")
        self._transport = transport or httpx.AsyncHTTPTransport()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return await self._retrier.send(_AsyncExchange(request, self._transport))

    async def aclose(self) -> None:
        await self._transport.aclose()


class _Exchange:
    def __init__(self, request: httpx.Request, transport: Any) -> None:
        self._request = request
        self._transport = transport
        self._timeouts: dict[str, float] = {}
        self._pieces: Any = None
        self.method = request.method
        self.origin = Origin.of_url(request.url)
        self.headers: MutableMapping[str, Any] = request.headers
        self.intent: Intent | None = request.extensions.get(SLOT)
        self.key_headers = request.headers.get_list(KEY_HEADER)

    def carry(self, intent: Intent) -> None:
        self._request.extensions = {**self._request.extensions, SLOT: intent}

    def label(self, response: httpx.Response, key: str) -> None:
        response.extensions = {**response.extensions, SLOT: key}

    def set_body(self, body: bytes) -> None:
        self._request.stream = httpx.ByteStream(body)

    def restore(self, response: httpx.Response, held: bytes, cut_off: Callable[[], Exception] | None) -> None:
        response.stream = (
            _Resumed(held, self._pieces, response.stream, cut_off) if cut_off else httpx.ByteStream(held)
        )

    def load(self, response: httpx.Response) -> None:
        response.request = self._request
        with suppress(httpx.DecodingError):
            response.read()

    def judge(self, error: Exception) -> Verdict:
        match error:
            case httpx.ConnectError(__cause__=Exception(args=[ssl.SSLCertVerificationError()])):
                return UNSENDABLE
            case httpx.ConnectError() | httpx.ConnectTimeout() | httpx.PoolTimeout() | httpx.ProxyError():
                return UNSENT
            case httpx.UnsupportedProtocol():
                return UNSENDABLE
            case httpx.LocalProtocolError():
                # h11 checks headers before it sends any. Other such errors can come later.
                return UNSENDABLE if str(error).startswith("Illegal header") else BROKEN
            case httpx.TransportError():
                return LOST
        return BROKEN

    def timed_out(self) -> Exception:
        return httpx.ReadTimeout("The deadline passed.")

    def _attempt(self, key_header: str | None, left_s: Callable[[], float]) -> httpx.Request:
        request = self._request
        self._shorten_timeouts(left_s())
        attempt = httpx.Request(
            request.method,
            request.url,
            headers=request.headers,
            stream=request.stream,
            extensions={**request.extensions, "timeout": self._timeouts},
        )
        attempt.read()
        if key_header is not None:
            attempt.headers[KEY_HEADER] = key_header
        return attempt

    def _shorten_timeouts(self, left_s: float) -> None:
        # In place, because httpcore looks a timeout up as each phase starts.
        given = self._request.extensions.get("timeout", {})
        for phase in ("pool", "connect", "write", "read"):
            self._timeouts[phase] = left_s if given.get(phase) is None else min(given[phase], left_s)


class _SyncExchange(_Exchange):
    def streamed_body(self) -> Read | None:
        stream = self._request.stream
        return None if isinstance(stream, httpx.ByteStream) else self._read_from(stream)

    async def send(self, key_header: str | None, left_s: Callable[[], float] | None) -> httpx.Response:
        request = self._attempt(key_header, left_s) if left_s else self._request
        return cast(httpx.Response, self._transport.handle_request(request))

    def reader(self, response: httpx.Response, left_s: Callable[[], float]) -> Read:
        self._shorten_timeouts(left_s())
        return self._read_from(response.stream)

    async def close(self, response: httpx.Response) -> None:
        cast(httpx.SyncByteStream, response.stream).close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def _read_from(self, stream: object) -> Read:
        pieces = self._pieces = iter(cast(httpx.SyncByteStream, stream))

        async def read() -> bytes | None:
            return next(pieces, None)

        return read


class _AsyncExchange(_Exchange):
    def streamed_body(self) -> Read | None:
        stream = self._request.stream
        if isinstance(stream, httpx.ByteStream):
            return None
        pieces = aiter(cast(httpx.AsyncByteStream, stream))
        return lambda: anext(pieces, None)

    async def send(self, key_header: str | None, left_s: Callable[[], float] | None) -> httpx.Response:
        if left_s is None:
            return cast(httpx.Response, await self._transport.handle_async_request(self._request))
        with anyio.move_on_after(left_s() + _GRACE_S):
            attempt = self._attempt(key_header, left_s)
            return cast(httpx.Response, await self._transport.handle_async_request(attempt))
        raise self.timed_out()

    def reader(self, response: httpx.Response, left_s: Callable[[], float]) -> Read:
        pieces = self._pieces = aiter(cast(httpx.AsyncByteStream, response.stream))

        async def read() -> bytes | None:
            with anyio.move_on_after(left_s()):
                return await anext(pieces, None)
            raise self.timed_out()

        return read

    async def close(self, response: httpx.Response) -> None:
        # Shielded, so that a cancelled call still gives its connection back.
        with anyio.move_on_after(1, shield=True):
            await cast(httpx.AsyncByteStream, response.stream).aclose()

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)


class _Resumed(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A body too long to hold: the part that was read, and then the rest from the connection."""

    def __init__(self, held: bytes, rest: Any, stream: Any, cut_off: Callable[[], Exception]) -> None:
        self._held = held
        self._rest = rest
        self._stream = stream
        self._cut_off = cut_off

    def __iter__(self) -> Iterator[bytes]:
        yield self._held
        try:
            yield from self._rest
        except httpx.TransportError as error:
            raise self._cut_off() from error

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._held
        try:
            async for piece in self._rest:
                yield piece
        except httpx.TransportError as error:
            raise self._cut_off() from error

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()
