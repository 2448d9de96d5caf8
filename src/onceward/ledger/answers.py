"""Builds the service's responses."""

import msgspec

from onceward import Answer

_encode = msgspec.json.Encoder().encode


def json_answer(status: int, value: object, *headers: tuple[str, str]) -> Answer:
    return bytes_answer(status, "application/json", _encode(value), *headers)


def bytes_answer(status: int, content_type: str, body: bytes, *headers: tuple[str, str]) -> Answer:
    return Answer(
        status, [("content-type", content_type), ("content-length", str(len(body))), *headers], body
    )


def with_headers(answer: Answer, *headers: tuple[str, str]) -> Answer:
    return Answer(answer.status, [*answer.headers, *headers], answer.body)
