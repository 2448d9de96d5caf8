"""The adapter for requests. It needs the `requests` extra."""

import io
import ssl
import time
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import BaseAdapter, HTTPAdapter
from urllib3 import exceptions as low
from urllib3.util.request import body_to_chunks
from urllib3.util.ssl_match_hostname import CertificateError

from onceward.client.intent import SLOT, Intent
from onceward.client.origins import Origin
from onceward.client.retry import DEFAULT_DEADLINE_S, DEFAULT_MAX_BODY_BYTES, Origins, Read, Retrier
from onceward.client.rules import BROKEN, LOST, UNSENDABLE, UNSENT, Verdict
from onceward.core.errors import SetupError
from onceward.core.keys import KEY_HEADER
from onceward.core.runner import run_sync

__all__ = ["RetryAdapter"]

_PIECE_BYTES = 2**16


class RetryAdapter(BaseAdapter):
    """`RetryTransport` for a `requests.Session`. Options for the pool go on `adapter`."""

    def __init__(
        self,
        *,
        origins: Origins,
        deadline: float | timedelta = DEFAULT_DEADLINE_S,
        max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
        adapter: BaseAdapter | None = None,
    ) -> None:
        super().__init__()
        self._retrier = Retrier(origins, deadline, max_body_bytes)
        if isinstance(adapter, HTTPAdapter) and adapter.max_retries.total != 0:
            raise SetupError(
                "The inner adapter has retries of its own, which would hide attempts that may have "
                "arrived. Leave out its max_retries=."
            )
        self._adapter = adapter or HTTPAdapter()

    def send(
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> requests.Response:
        options = {"stream": stream, "verify": verify, "cert": cert, "proxies": proxies}
        exchange = _Exchange(request, self._adapter, _as_timeout(timeout), options)
        response: Any = run_sync(self._retrier.send(exchange))
        # Auth hooks copy `request` and send the copy through `connection`.
        response.request, response.connection = request, self
        return response  # type: ignore[no-any-return]

    def close(self) -> None:
        self._adapter.close()


def _as_timeout(timeout: Any) -> urllib3.Timeout:
    if isinstance(timeout, urllib3.Timeout):
        return timeout
    connect_s, read_s = timeout if isinstance(timeout, tuple) else (timeout, timeout)
    return urllib3.Timeout(connect=connect_s, read=read_s)


def _cut_in_headers(raw: urllib3.HTTPResponse) -> bool:
    # http.client takes a hang-up for the end of the headers. A whole HTTP/1.1 answer says how it will end.
    return (
        raw.version == 11
        and raw.tell() == 0
        and raw.length_remaining is None
        and not raw.chunked
        and "close" not in raw.headers.get("Connection", "").lower()
    )


class _Exchange:
    def __init__(
        self, request: Any, adapter: BaseAdapter, timeout: urllib3.Timeout, options: dict[str, Any]
    ) -> None:
        self._request = request
        self._adapter = adapter
        self._timeout = timeout
        self._options = options
        url = urlsplit(request.url)
        key = request.headers.get(KEY_HEADER)
        self.method: str = request.method
        self.origin = Origin.of(url.scheme, url.hostname or "", url.port)
        self.headers: MutableMapping[str, Any] = request.headers
        self.intent: Intent | None = request.hooks.get(SLOT, [None])[0]
        self.key_headers = [] if key is None else [key.decode("latin-1") if isinstance(key, bytes) else key]

    def carry(self, intent: Intent) -> None:
        # A new dict, because copies of a prepared request share theirs.
        self._request.hooks = {**self._request.hooks, SLOT: [intent]}

    def label(self, response: requests.Response, key: str) -> None:
        setattr(response, SLOT, key)

    def streamed_body(self) -> Read | None:
        if isinstance(self._request.body, bytes | str | None):
            return None
        pieces = iter(body_to_chunks(self._request.body, self.method, _PIECE_BYTES).chunks or ())

        async def read() -> bytes | None:
            piece: bytes | str | None = next(pieces, None)
            return piece.encode() if isinstance(piece, str) else piece

        return read

    def set_body(self, body: bytes) -> None:
        self._request.body = body
        # Otherwise a redirect would try to rewind the file that these bytes replace.
        self._request._body_position = None

    async def send(self, key_header: str | None, left_s: Callable[[], float] | None) -> requests.Response:
        attempt = self._request.copy()
        timeout: Any = self._timeout.clone()
        if key_header is not None:
            attempt.headers[KEY_HEADER] = key_header
        if left_s is not None:
            timeout.total = min(left_s(), timeout.total or left_s())
        return self._adapter.send(attempt, timeout=timeout, **self._options)

    def reader(self, response: requests.Response, left_s: Callable[[], float]) -> Read:
        raw: Any = response.raw

        async def read() -> bytes | None:
            if sock := getattr(raw.connection, "sock", None):
                sock.settimeout(min(left_s(), sock.gettimeout() or left_s()))
            piece: bytes = raw.read1(_PIECE_BYTES, decode_content=False)
            if not piece and _cut_in_headers(raw):
                raise requests.ConnectionError("The connection closed within the response's headers.")
            return piece or None

        return read

    def restore(
        self, response: requests.Response, held: bytes, cut_off: Callable[[], Exception] | None
    ) -> None:
        raw: Any = response.raw
        body: Any = _Resumed(held, raw, cut_off) if cut_off else io.BytesIO(held)
        response.raw = urllib3.HTTPResponse(
            body=body,
            headers=raw.headers,
            status=raw.status,
            version=raw.version,
            reason=raw.reason,
            preload_content=False,
            decode_content=False,
            # The session reads cookies from here.
            original_response=raw._original_response,
            request_method=self.method,
        )

    async def close(self, response: requests.Response) -> None:
        response.close()

    def load(self, response: requests.Response) -> None:
        with suppress(requests.exceptions.ContentDecodingError):
            _ = response.content

    def judge(self, error: Exception) -> Verdict:
        cause: object = error.args[0] if error.args else None
        if isinstance(cause, low.MaxRetryError):
            cause = cause.reason
        if isinstance(cause, low.ProxyError):
            # Not proof in itself: urllib3 also says this of a proxy that hung up after taking the request.
            cause = cause.original_error
        match cause:
            case low.ConnectTimeoutError():  # Refused connections and failed look-ups are among these.
                return UNSENT
            case low.SSLError(args=[ssl.SSLCertVerificationError() | CertificateError()]):
                return UNSENDABLE
        if isinstance(error, requests.ConnectionError | requests.Timeout | low.HTTPError):
            return LOST
        if isinstance(error, requests.exceptions.InvalidURL | requests.exceptions.InvalidSchema):
            return UNSENDABLE
        return BROKEN

    def timed_out(self) -> Exception:
        return requests.ReadTimeout("The deadline passed.")

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class _Resumed(io.RawIOBase):
    """A body too long to hold: the part that was read, and then the rest from the connection."""

    def __init__(self, held: bytes, rest: urllib3.HTTPResponse, cut_off: Callable[[], Exception]) -> None:
        self._held = io.BytesIO(held)
        self._rest = rest
        self._cut_off = cut_off

    def readinto(self, buffer: Any) -> int:
        try:
            piece = self._held.read(len(buffer)) or self._rest.read1(len(buffer), decode_content=False)
        except low.HTTPError as error:
            raise self._cut_off() from error
        buffer[: len(piece)] = piece
        return len(piece)

    def close(self) -> None:
        self._rest.close()
        self._rest.release_conn()
        super().close()
