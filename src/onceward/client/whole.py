"""Retries for an httpx client as it stands, whichever way its requests leave."""

from datetime import timedelta
from typing import Any

import httpx

from onceward.client.retry import DEFAULT_DEADLINE_S, DEFAULT_MAX_BODY_BYTES, Origins, Retrier
from onceward.client.transports import AsyncRetryTransport, RetryTransport
from onceward.core.errors import SetupError


def with_retries[C: (httpx.Client, httpx.AsyncClient)](
    client: C,
    *,
    origins: Origins,
    deadline: float | timedelta = DEFAULT_DEADLINE_S,
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
) -> C:
    """Put a retrying transport in front of each of the client's own, those of its proxies included."""
    if not isinstance(client, httpx.Client | httpx.AsyncClient):
        raise SetupError("with_retries() takes an httpx client. For requests, mount a RetryAdapter.")
    kind: Any = RetryTransport if isinstance(client, httpx.Client) else AsyncRetryTransport
    listed = [str(origin) for origin in Retrier(origins, deadline, max_body_bytes).origins]

    def wrap(transport: object) -> Any:
        if isinstance(transport, kind):
            raise SetupError(
                "This client retries already. A second layer would hide attempts from the first."
            )
        return kind(origins=listed, deadline=deadline, max_body_bytes=max_body_bytes, transport=transport)

    # httpx has no public way to reach the transports that it built. A mount of None means the main one.
    mounts = {pattern: each and wrap(each) for pattern, each in client._mounts.items()}
    client._transport, client._mounts = wrap(client._transport), mounts
    return client
