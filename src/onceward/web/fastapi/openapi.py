"""The key's header and errors in an OpenAPI document."""

from collections.abc import Collection
from typing import Any

from onceward.core import errors
from onceward.core.http import RouteOptions
from onceward.core.keys import KEY_HEADER, MAX_KEY_CHARACTERS
from onceward.web.decorator import SAFE_METHODS

_PROBLEM = "OncewardProblem"
_ERRORS: list[type[errors.OncewardError]] = [
    errors.InvalidKey,
    errors.InFlight,
    errors.RequestTooLarge,
    errors.KeyReused,
    errors.Unavailable,
    errors.OutcomeUnknown,
]


def document(schema: dict[str, Any], path: str, methods: Collection[str], options: RouteOptions) -> None:
    """Add to what the application wrote. FastAPI keeps `schema`, so this may meet its own work."""
    for method in set(methods) - SAFE_METHODS:
        operation = schema.get("paths", {}).get(path, {}).get(method.lower())
        if operation is not None:
            _add_key(operation, options.get("required", True))
            _add_responses(operation.setdefault("responses", {}), options)
            schema.setdefault("components", {}).setdefault("schemas", {})[_PROBLEM] = _problem_schema()


def _add_key(operation: dict[str, Any], required: bool) -> None:
    parameters = operation.setdefault("parameters", [])
    for each in parameters:
        if (each.get("in"), each.get("name", "").lower()) == ("header", KEY_HEADER.lower()):
            each["required"] = required or each.get("required", False)
            return
    parameters.append(
        {
            "name": KEY_HEADER,
            "in": "header",
            "required": required,
            "description": "A new unique value, such as a UUID, for each operation; the same on each retry.",
            "schema": {"type": "string", "minLength": 1, "maxLength": MAX_KEY_CHARACTERS},
        }
    )


def _add_responses(responses: dict[str, Any], options: RouteOptions) -> None:
    for status, response in responses.items():
        if status[0] in "23" and "$ref" not in response:
            _add_header(response, "Idempotent-Replayed", "string", "`true` on a repeat of the first answer.")
    possible: list[type[errors.OncewardError]] = [
        *([errors.MissingKey] if options.get("required", True) else []),
        *([errors.ReplayForbidden] if options.get("authorize_replay") else []),
        *_ERRORS,
    ]
    for error in possible:
        response = responses.setdefault(str(error.status), {})
        if "$ref" in response:
            continue
        line = f"{error.title} (`urn:onceward:{error.code}`)"
        if line not in (described := response.get("description", "")):
            response["description"] = f"{described}\n\n{line}".lstrip()
        problem = {"schema": {"$ref": f"#/components/schemas/{_PROBLEM}"}}
        response.setdefault("content", {}).setdefault("application/problem+json", problem)
        if error.retry_after_s:
            _add_header(response, "Retry-After", "integer", "Seconds before a retry under the same key.")


def _add_header(response: dict[str, Any], name: str, kind: str, description: str) -> None:
    response.setdefault("headers", {}).setdefault(
        name, {"description": description, "schema": {"type": kind}}
    )


def _problem_schema() -> dict[str, Any]:
    members = {"type": "string", "title": "string", "status": "integer", "detail": "string"}
    return {
        "title": _PROBLEM,
        "description": "An RFC 9457 problem document.",
        "type": "object",
        "required": list(members),
        "properties": {name: {"type": kind} for name, kind in members.items()},
    }
