"""/idempotency-keys and /idempotency-policy"""

import msgspec

from onceward import Answer, InFlight, InvalidKey
from onceward.ledger.answers import json_answer
from onceward.ledger.models import KeyRecord, RecordedResponse
from onceward.ledger.problems import UnknownKey
from onceward.ledger.request import Request
from onceward.ledger.service import Service
from onceward.ledger.settings import MAX_BODY_BYTES
from onceward.web import HTTP_OPERATION, parse_key


async def get_key(service: Service, request: Request) -> Answer:
    """Read the record of one of your keys. A 404 never proves failure: retry under the same key."""
    tenant = await service.authenticate(request)
    try:
        key = parse_key([request.tail]) if request.tail.startswith('"') else request.tail
        info = await service.once.look_up(scope=tenant.name, operation=HTTP_OPERATION, key=key)
    except InvalidKey:
        info = None
    if info is None:
        raise UnknownKey
    if info.state == "in-flight":
        raise InFlight("A request under this key is still running. Ask again, or retry under the same key.")
    response = None
    if isinstance(answer := info.value, Answer):
        body = msgspec.Raw(answer.body) if answer.body else None
        response = RecordedResponse(answer.status, dict(answer.headers), body)
    return json_answer(200, KeyRecord(str(key), info.state, info.completed_at, info.expires_at, response))


async def get_policy(service: Service, request: Request) -> Answer:
    """Read how this server treats idempotency keys."""
    settings = service.settings
    policy = {
        "key": {
            "header": "Idempotency-Key",
            "generation": "The client makes a new unique value, such as a random UUID, for each operation, "
            "and sends the same value on each retry of it. The server never makes one up.",
            "syntax": "Printable ASCII, bare or as a quoted string. Keys are case-sensitive.",
            "max_characters": 255,
            "required": "POST /transfers needs this header, Transfer-Precondition, or both.",
            "optional": ["POST /accounts", "PATCH /accounts/{id}", "DELETE /accounts/{id}"],
        },
        "scope": "The tenant that the API key names. All routes share one set of keys.",
        "retention": {
            "seconds": _plain(settings.retention_s),
            "counted_from": "completion",
            "afterwards": "The key is new again. A transfer's `reference` stays unique for ever.",
        },
        "reuse": {
            "status": 422,
            "when": "The method, path, query or body differs from the first request's, which still replays.",
            "ignored": "Headers, the order of members and fields, and white space and escapes in JSON.",
        },
        "concurrency": {
            "wait_seconds": _plain(settings.wait_s),
            "status": 409,
            "when": "A copy of a request in flight waits for its answer, then gets 409 with Retry-After.",
            "isolation": settings.isolation if service.once.dialect == "postgres" else "serializable",
        },
        "replay": {
            "header": "Idempotent-Replayed: true",
            "gives": "The recorded status, headers and body. The API key is checked again; a token is not.",
        },
        "outcomes": {
            "kept": [200, 201, 204, 402, 404, 409],
            "not_kept": [400, 401, 408, 412, 413, 422, 428, 500, 503],
            "note": "A 409 with Retry-After is not kept. After a 503, a retry under the same key finds out.",
        },
        "max_body_bytes": MAX_BODY_BYTES,
    }
    return json_answer(200, policy)


def _plain(seconds: float) -> float:
    return int(seconds) if seconds == int(seconds) else seconds
