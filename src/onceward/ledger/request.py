"""An HTTP request, read from ASGI with no more work than the service needs."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from onceward import RequestTooLarge, Unavailable
from onceward.ledger.inputs import Reader, as_read
from onceward.ledger.models import Input
from onceward.ledger.problems import Unauthorized
from onceward.ledger.settings import MAX_BODY_BYTES
from onceward.ledger.tenants import digest_of
from onceward.web import fingerprint_request, parse_key

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# Only padding makes a valid body larger than this, so few places are kept for those that are.
_SMALL_BODY_BYTES = 16 << 10
_MAX_LARGE_BODIES = 32


class ClientGone(Exception):
    """The client left before its request was whole."""


class Request:
    __slots__ = ("_headers", "_large", "_receive", "_scope", "receiving", "tail")

    def __init__(self, scope: Message, receive: Receive, tail: str, large: set[Request]) -> None:
        """`large` has the worker's requests that hold a large body. The caller takes this one out again."""
        self._scope, self._receive, self._large = scope, receive, large
        self.tail = tail  # the path's parameter
        self.receiving = False
        self._headers: dict[bytes, bytes] = dict(scope["headers"])

    @property
    def query(self) -> bytes:
        query: bytes = self._scope["query_string"]
        return query

    def headers(self, name: bytes) -> list[str]:
        every = self._scope["headers"]
        if len(every) == len(self._headers):
            value = self._headers.get(name)
            return [] if value is None else [value.decode("latin-1")]
        return [value.decode("latin-1") for each, value in every if each == name]

    def header(self, name: bytes) -> str | None:
        """Repeats with different values make a list, as in RFC 9110."""
        values = self.headers(name)
        if len(values) > 1:
            return ", ".join(dict.fromkeys(values))
        return values[0] if values else None

    def api_key_digest(self) -> str:
        words = (self.header(b"authorization") or "").split()
        if len(words) != 2 or words[0].lower() != "bearer":
            raise Unauthorized
        return digest_of(words[1].encode())

    def idempotency_key(self) -> str | None:
        return parse_key(self.headers(b"idempotency-key"))

    async def body(self) -> bytes:
        # The parser allows only digits here, but more leading zeros than int() does.
        if float(self._headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            raise _too_large()
        body = bytearray()
        self.receiving = True
        while self.receiving:
            message = await self._receive()
            if message["type"] != "http.request":
                raise ClientGone
            body += message.get("body", b"")
            if len(body) > MAX_BODY_BYTES:
                self.receiving = False
                raise _too_large()
            if len(body) > _SMALL_BODY_BYTES:
                self._large.add(self)
                if len(self._large) > _MAX_LARGE_BODIES:
                    raise Unavailable("Too many large requests are in progress. Retry under the same key.")
            self.receiving = message.get("more_body", False)
        return bytes(body)

    def parse[Model: Input](self, reader: Reader[Model], body: bytes) -> Model:
        return reader.body(self._content_type(), body)

    def fingerprint(self, body: bytes) -> bytes:
        scope = self._scope
        media_type, body = as_read(self._content_type(), body)
        return fingerprint_request(scope["method"], scope["path"], self.query, media_type, body)

    def _content_type(self) -> str:
        return self._headers.get(b"content-type", b"").decode("latin-1")


def _too_large() -> RequestTooLarge:
    return RequestTooLarge(f"The request body is over {MAX_BODY_BYTES} bytes (1 MiB). Send less.")
