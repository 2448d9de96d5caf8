"""Builds the service's responses."""

import msgspec

from onceward import Answer

_encode = msgspec.json.Encoder().encode


def json_answer(status: int, value: object, *headers: tuple[str, str]) -> Answer:
    body = _encode(value)
    return Answer(
        status, [("content-type", "application/json"), ("content-length", str(len(body))), *headers], body
    )


def with_headers(answer: Answer, *headers: tuple[str, str]) -> Answer:
    return Answer(answer.status, [*answer.headers, *headers], answer.body)
