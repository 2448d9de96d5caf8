"""The OpenAPI document, made from the routes and from the models that validate requests."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import msgspec

from onceward import OncewardError
from onceward.ledger.models import Input, Problem
from onceward.ledger.problems import Unauthorized

Json = dict[str, Any]

_HEADERS = {
    "Idempotency-Key": "A new unique value for each operation, and the same one on each retry of it.",
    "Transfer-Precondition": "A token from POST /transfer-preconditions, quoted or bare.",
    "If-Match": "The account's ETag. PATCH needs it.",
    "If-None-Match": "An ETag read before.",
    "ETag": "Changes whenever the resource does, and never returns to an old value.",
    "Location": "Where the new resource is.",
    "Idempotent-Replayed": "`true` on an answer that was recorded for an earlier request under this key.",
    "Retry-After": "Present when a retry under the same key is invited: seconds to wait.",
}


@dataclass(frozen=True, kw_only=True)
class Operation:
    body: type[Input] | None = None
    query: type[Input] | None = None
    headers: tuple[str, ...] = ()
    status: int = 200
    gives: Any = None
    etag: bool = False
    problems: tuple[type[OncewardError], ...] = ()


def document(routes: Sequence[tuple[str, str, Callable[..., Any], Operation]]) -> Json:
    models = [Problem, *(model for *_, each in routes for model in (each.body, each.gives) if model)]
    references, components = msgspec.json.schema_components(
        models, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(models, references, strict=True))
    paths: dict[str, Json] = {}
    for method, path, handler, operation in routes:
        described = paths.setdefault(path, {})[method.lower()] = {
            "operationId": handler.__name__,
            "summary": handler.__doc__ or "",
            "security": [{"apiKey": []}] if Unauthorized in operation.problems else [],
            "parameters": _parameters(path, operation),
            "responses": _responses(operation, schemas),
        }
        if operation.body:
            media_types = ("application/json", "application/x-www-form-urlencoded")
            content = {each: {"schema": schemas[operation.body]} for each in media_types}
            described["requestBody"] = {"required": True, "content": content}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Onceward transfers",
            "version": version("onceward"),
            "description": "A ledger in which a retry never moves money twice. See /idempotency-policy.",
        },
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _header(name: str) -> Json:
    return {"description": _HEADERS[name], "schema": {"type": "string"}}


def _parameters(path: str, operation: Operation) -> list[Json]:
    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", path)
    ]
    if operation.query:
        (model,) = msgspec.json.schema_components([operation.query])[1].values()
        parameters += [
            {"name": name, "in": "query", "schema": each} for name, each in model["properties"].items()
        ]
    return parameters + [{"name": name, "in": "header", **_header(name)} for name in operation.headers]


def _responses(operation: Operation, schemas: dict[Any, Json]) -> Json:
    sent = {
        "ETag": operation.etag,
        "Location": operation.status == HTTPStatus.CREATED,
        "Idempotent-Replayed": "Idempotency-Key" in operation.headers,
    }
    success: Json = {
        "description": HTTPStatus(operation.status).phrase,
        "headers": {name: _header(name) for name in sent if sent[name]},
    }
    if operation.gives:
        success["content"] = {"application/json": {"schema": schemas[operation.gives]}}
    responses = {str(operation.status): success}
    if "If-None-Match" in operation.headers:
        responses["304"] = {"description": HTTPStatus.NOT_MODIFIED.phrase}
    for status in sorted({problem.status for problem in operation.problems}):
        problems = [problem for problem in operation.problems if problem.status == status]
        invites_retry = any(each.retry_after_s for each in problems)
        responses[str(status)] = {
            "description": "; ".join(f"{each.title} (`urn:onceward:{each.code}`)" for each in problems),
            "headers": {"Retry-After": _header("Retry-After")} if invites_retry else {},
            "content": {"application/problem+json": {"schema": schemas[Problem]}},
        }
    return responses
