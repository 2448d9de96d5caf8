"""Accepts each webhook at once, and tells a GET which transfers it has heard of, and how late."""

import time
from datetime import datetime

import msgspec

transfers_by_event: dict[bytes, str] = {}
delays_ms: list[float] = []


class Transfer(msgspec.Struct):
    id: str
    created_at: datetime


class Event(msgspec.Struct):
    data: Transfer


decode = msgspec.json.Decoder(Event).decode


async def app(scope, receive, send):
    answer = b""
    if scope["method"] == "POST":
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body")
        transfer = decode(body).data
        transfers_by_event[dict(scope["headers"])[b"webhook-id"]] = transfer.id
        delays_ms.append((time.time() - transfer.created_at.timestamp()) * 1000)
    elif scope["path"] == "/transfers":
        answer = msgspec.json.encode(list(transfers_by_event.values()))
    elif scope["path"] == "/delays":
        answer = msgspec.json.encode(sorted(delays_ms))
        delays_ms.clear()
    await send({"type": "http.response.start", "status": 200 if answer else 204})
    await send({"type": "http.response.body", "body": answer})
