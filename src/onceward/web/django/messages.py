"""Translates Django's requests and responses to and from the core's."""

import secrets
from collections.abc import Iterator
from io import BytesIO
from typing import Any

from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpResponse, UnreadablePostError

from onceward.core.errors import InvalidRequest, SetupError
from onceward.core.http import Route
from onceward.core.records import Answer, Claim
from onceward.web.django.config import Policy

KEY_VARIABLE = "HTTP_IDEMPOTENCY_KEY"

_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
_ESCAPES = str.maketrans({character: f"%{ord(character):02X}" for character in '"%\\\r\n'})


def claim_for(policy: Policy, request: Any, scope: str, key: str) -> Claim | None:
    route = policy.form_route if request.content_type in _FORMS else policy.route
    content_type, body = request.META.get("CONTENT_TYPE", ""), buffer_body(route, request)
    if body is None:
        content_type, body = _rebuilt_form(route, request)
    query = request.META.get("QUERY_STRING", "")
    raw_query = query.encode("latin-1" if isinstance(request, WSGIRequest) else "utf-8")
    return route.claim(scope, key, request.method, request.path, raw_query, content_type, body)


def buffer_body(route: Route, request: Any) -> bytes | None:
    """The body, left for the view to read as it would have. None if something has consumed it."""
    length = str(request.META.get("CONTENT_LENGTH", ""))
    declared = int(length[:20]) if length.isascii() and length.isdigit() else 0
    route.check_body_size(declared)
    body: bytes | None = getattr(request, "_body", None)
    if body is None:
        body = getattr(request, "_onceward_body", None)
    if body is None and not request._read_started:
        # Not request.body, whose size limit does not apply to uploads.
        try:
            body = request.read(route.max_body_bytes + 1)
        except UnreadablePostError as error:
            raise _cut_short() from error
        request._stream.close()
        request._onceward_body, request._stream, request._read_started = body, BytesIO(body), False
    if body is not None:
        route.check_body_size(len(body))
        if len(body) < declared:
            raise _cut_short()
    return body


def _cut_short() -> InvalidRequest:
    return InvalidRequest("The request body is shorter than its Content-Length. Send it again, whole.")


def _rebuilt_form(route: Route, request: Any) -> tuple[str, bytes]:
    """The CSRF check parses a multipart body as it streams in, and leaves only its fields and files."""
    if request.content_type != "multipart/form-data" or not hasattr(request, "_files"):
        raise SetupError(
            "Something read the request's stream before @idempotent could fingerprint it. "
            "Have that code use request.body, which keeps a copy."
        )
    route.check_body_size(sum(file.size for _, files in request._files.lists() for file in files))
    boundary = secrets.token_hex(16)
    start = f"--{boundary}\r\nContent-Disposition: form-data; name="
    parts = [piece for head, content in _parts(request) for piece in (_bytes(start + head), content, b"\r\n")]
    return f"multipart/form-data; boundary={boundary}", b"".join([*parts, _bytes(f"--{boundary}--\r\n")])


def _parts(request: Any) -> Iterator[tuple[str, bytes]]:
    for name, values in request._post.lists():
        for value in values:
            if isinstance(value, str):  # DRF lists the files here too
                yield f'"{name.translate(_ESCAPES)}"\r\n\r\n', _bytes(value)
    for name, files in request._files.lists():
        for file in files:
            position = file.tell()
            file.seek(0)
            names = f'"{name.translate(_ESCAPES)}"; filename="{file.name.translate(_ESCAPES)}"'
            kind = f"\r\nContent-Type: {file.content_type.translate(_ESCAPES)}" if file.content_type else ""
            yield f"{names}{kind}\r\n\r\n", file.read()
            file.seek(position)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def to_answer(response: Any) -> Answer:
    return Answer(
        response.status_code, list(response.items()), b"" if response.streaming else response.content
    )


def to_response(answer: Answer) -> HttpResponse:
    response = HttpResponse(answer.body, status=answer.status)
    del response["Content-Type"]
    for name, value in answer.headers:
        response[name] = value
    return response
