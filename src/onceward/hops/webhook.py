"""Senders that POST each event to one URL, signed as Standard Webhooks specifies."""

import base64
import hmac
import secrets
import time
from collections.abc import Sequence
from typing import Self

import httpx
import msgspec

from onceward.core.errors import SetupError
from onceward.core.settings import Duration, seconds
from onceward.hops.events import Delivery, SendFailed
from onceward.hops.webhook_wire import MAX_ANSWER_BYTES, Poster

__all__ = ["AsyncWebhook", "Webhook", "new_secret"]

_PREFIX = "whsec_"
_LEAST_SECRET_BYTES = 16
_GONE = 410


def new_secret() -> str:
    """A signing secret, to be shared with the receiver alone."""
    return _PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


class _Endpoint:
    def __init__(self, url: str, secret: str | Sequence[str]) -> None:
        given = list(secret) if isinstance(secret, list | tuple) and secret else [secret]
        parsed, self._keys = _checked_url(url), [_key_of(each) for each in given]
        self._url = parsed.copy_with(userinfo=b"")  # httpx logs URLs
        self._headers = {"Content-Type": "application/json", "User-Agent": "onceward"}
        if parsed.userinfo:
            credentials = base64.b64encode(f"{parsed.username}:{parsed.password}".encode())
            self._headers["Authorization"] = f"Basic {credentials.decode()}"

    def _request(self, event: Delivery) -> tuple[dict[str, str], bytes]:
        body = b'{"type":%b,"data":%b}' % (msgspec.json.encode(event.type), event.body)
        timestamp = str(int(time.time()))
        signed = f"{event.id}.{timestamp}.".encode() + body
        signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in self._keys)
        headers = {
            **self._headers,
            "Idempotency-Key": event.id,
            "webhook-id": event.id,
            "webhook-timestamp": timestamp,
            "webhook-signature": " ".join(f"v1,{each}" for each in signatures),
        }
        return headers, body


class AsyncWebhook(_Endpoint):
    """For `AsyncOutbox.relay`. Each of several secrets signs. Give `client` for a proxy or a certificate."""

    def __init__(
        self, url: str, *, secret: str | Sequence[str], client: httpx.AsyncClient | None = None
    ) -> None:
        super().__init__(url, secret)
        self._client, self._poster = client, Poster(self._url)

    async def __call__(self, event: Delivery) -> None:
        headers, body = self._request(event)
        if self._client is None:
            return _require_success(*await self._poster.post(headers, body))
        async with self._client.stream(
            "POST", self._url, headers=headers, content=body, follow_redirects=False
        ) as answer:
            if _is_short(answer):
                async for _ in answer.aiter_raw():
                    pass
        return _require_success(answer.status_code, answer.headers.get("retry-after", ""))

    async def close(self) -> None:
        """A client that was given stays its owner's to close."""
        await self._poster.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *raised: object) -> None:
        await self.close()


class Webhook(_Endpoint):
    """For `Outbox.relay`. Each of several secrets signs. Give `client` for a proxy or a certificate."""

    def __init__(
        self,
        url: str,
        *,
        secret: str | Sequence[str],
        client: httpx.Client | None = None,
        timeout: Duration = 10,
    ) -> None:
        super().__init__(url, secret)
        self._timeout_s, self._owned = seconds("timeout", timeout), client is None
        # Given a transport, httpx takes no proxy from the environment, just as AsyncWebhook takes none.
        self._client = client or httpx.Client(transport=httpx.HTTPTransport())

    def __call__(self, event: Delivery) -> None:
        headers, body = self._request(event)
        with self._client.stream(
            "POST", self._url, headers=headers, content=body, follow_redirects=False, timeout=self._timeout_s
        ) as answer:
            if _is_short(answer):
                for _ in answer.iter_raw():
                    pass
        _require_success(answer.status_code, answer.headers.get("retry-after", ""))

    def close(self) -> None:
        """A client that was given stays its owner's to close."""
        if self._owned:
            self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()


def _is_short(answer: httpx.Response) -> bool:
    """Only the status matters. Reading a short body keeps the connection for the next event."""
    length = answer.headers.get("content-length", "0" if answer.status_code == 204 else "")
    return not answer.is_stream_consumed and length.isdecimal() and int(length) <= MAX_ANSWER_BYTES


def _require_success(status: int, retry_after: str) -> None:
    if 200 <= status < 300:
        return
    why = ", and redirects are not followed" if 300 <= status < 400 else ""
    wait_s = int(retry_after) if len(retry_after) < 9 and retry_after.strip().isdecimal() else 0
    raise SendFailed(f"The receiver answered {status}{why}.", final=status == _GONE, retry_after=wait_s)


def _checked_url(url: str) -> httpx.URL:
    unfit = SetupError("A webhook's URL must read like https://host/path.")  # it may hold a password
    try:
        parsed = httpx.URL(str(url).strip())
    except httpx.InvalidURL, ValueError:
        raise unfit from None
    port = 1 if parsed.port is None else parsed.port
    if (
        parsed.scheme not in ("http", "https")
        or not parsed.host
        or "%" in parsed.host
        or not 0 < port < 65536
    ):
        raise unfit
    return parsed


def _key_of(secret: object) -> bytes:
    try:
        text = secret.strip().removeprefix(_PREFIX).rstrip("=") if isinstance(secret, str) else ""
        key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < _LEAST_SECRET_BYTES:
        raise SetupError(
            f"A webhook's secret is {_PREFIX} and then {_LEAST_SECRET_BYTES} or more random bytes in base64, "
            f'as from: echo "{_PREFIX}$(openssl rand -base64 32)"'
        )
    return key
