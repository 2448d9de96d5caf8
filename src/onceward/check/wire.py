"""One HTTP exchange on a connection of its own, which can be held back or cut at a chosen moment."""

import base64
import ipaddress
import socket
import struct
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal

import httpx

_MAX_ANSWER_BYTES = 16 * 2**20

Hook = Callable[[], object]


class HangUp(Exception):
    """Raised by a hook to close the connection."""


@dataclass(frozen=True)
class Answer:
    status: int | None  # None when no answer came.
    headers: httpx.Headers = field(default_factory=httpx.Headers)
    content: bytes = b""
    error: str = ""
    latency_seconds: float = 0

    @property
    def ok(self) -> bool:
        # 303 is how a form says "done, see there". Any other redirect may lead to a login page.
        return self.status is not None and (200 <= self.status < 300 or self.status == 303)

    @property
    def unavailable(self) -> bool:
        return self.status is None or self.status >= 500 or self.status in (408, 429)

    @property
    def in_flight(self) -> bool:
        return self.status in (409, 423, 425)

    @property
    def retry_after_seconds(self) -> int:
        value = self.headers.get("retry-after", "")
        return int(value) if value.isascii() and value.isdecimal() and len(value) < 10 else 0

    @property
    def says_replayed(self) -> bool:
        return any("replay" in name and value.lower() == "true" for name, value in self.headers.items())

    def __str__(self) -> str:
        if self.status is None:
            return f"no answer ({self.error})"
        location = f"Location: {self.headers['location']} " if "location" in self.headers else ""
        return f"{self.status} {location}{self.content.decode(errors='replace')}"


def is_loopback(url: httpx.URL) -> bool:
    """Judges by spelling alone: what a name resolves to can change between the look-up and the write."""
    try:
        return ipaddress.ip_address(url.host).is_loopback
    except ValueError:
        return url.host == "localhost"


def same_origin(one: httpx.URL, other: httpx.URL) -> bool:
    return (one.scheme, one.host, one.port) == (other.scheme, other.host, other.port)


def with_basic_auth(headers: httpx.Headers, url: httpx.URL) -> httpx.Headers:
    headers = headers.copy()
    if url.userinfo:
        pair = f"{url.username}:{url.password}".encode()
        headers.setdefault("Authorization", f"Basic {base64.b64encode(pair).decode()}")
    return headers


class Wire:
    """A bare transport, so that there are no cookies, proxies or redirects to blur a trial."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._transport = httpx.HTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))

    def close(self) -> None:
        self._transport.close()

    def exchange(
        self,
        request: httpx.Request,
        *,
        connected: Hook | None = None,
        sent: Hook | None = None,
        answered: Hook | None = None,
        reset_after: Literal["head", "body"] | None = None,
    ) -> Answer:
        sent_at = time.monotonic()

        def trace(event: str, info: Any) -> None:
            nonlocal sent_at
            if event == "http11.send_request_headers.started" and connected:
                connected()
            elif event == "http11.receive_response_headers.started":
                sent_at = time.monotonic()
                if sent:
                    sent()
            elif event == "http11.receive_response_body.complete" and answered:
                answered()

        request.headers.setdefault("User-Agent", "onceward-check")
        request.extensions = {"trace": trace, "timeout": httpx.Timeout(self._timeout_seconds).as_dict()}
        try:
            with closing(self._transport.handle_request(request)) as response:
                latency_seconds = time.monotonic() - sent_at
                if reset_after:
                    # Closing with a linger of zero sends RST, as a broken network path would.
                    connection = response.extensions["network_stream"].get_extra_info("socket")
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                content = b"" if reset_after == "head" else self._read(response)
        except HangUp:
            return Answer(None, error="hung up")
        except httpx.RequestError as error:
            return Answer(None, error=str(error) or type(error).__name__)
        return Answer(response.status_code, response.headers, content, latency_seconds=latency_seconds)

    def _read(self, response: httpx.Response) -> bytes:
        deadline = time.monotonic() + self._timeout_seconds
        content = bytearray()
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > _MAX_ANSWER_BYTES:
                raise httpx.ReadError("the answer is over 16 MiB")
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout("the answer did not end in time")
        return bytes(content)
