"""Every route, with what the OpenAPI document says of it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from onceward import (
    Answer,
    InFlight,
    InvalidKey,
    InvalidRequest,
    KeyReused,
    MissingKey,
    OncewardError,
    OutcomeUnknown,
    PreconditionFailed,
    PreconditionRequired,
    RequestTooLarge,
    Unavailable,
)
from onceward.ledger import metrics, models, openapi, problems, site
from onceward.ledger.answers import bytes_answer, json_answer
from onceward.ledger.api import accounts, keys, transfers
from onceward.ledger.openapi import Operation
from onceward.ledger.request import Request
from onceward.ledger.service import Service


@dataclass(frozen=True)
class Route:
    """A path may end in one `{parameter}`, which takes all the rest, slashes included."""

    method: str
    path: str
    handler: Callable[[Service, Request], Awaitable[Answer]]
    operation: Operation | None = None  # None leaves it out of the OpenAPI document


async def get_health(service: Service, request: Request) -> Answer:
    """See whether the database answers."""
    await service.authenticator.look_up("")  # shared, so anonymous callers cannot fill the pool
    return json_answer(200, models.Health("ok"))


async def get_metrics(service: Service, request: Request) -> Answer:
    return bytes_answer(200, metrics.CONTENT_TYPE, (await service.metrics.text()).encode())


async def get_openapi(service: Service, request: Request) -> Answer:
    """Read this document."""
    return _document()


@cache
def _document() -> Answer:
    described = [
        (route.method, route.path, route.handler, route.operation) for route in ROUTES if route.operation
    ]
    return json_answer(200, openapi.document(described))


_Problems = tuple[type[OncewardError], ...]
_READ: _Problems = (problems.Unauthorized, Unavailable)
_BODY: _Problems = (*_READ, InvalidRequest, RequestTooLarge)
_WRITE: _Problems = (*_BODY, InvalidKey, InFlight, KeyReused, OutcomeUnknown)
_OF_TRANSFERS: _Problems = (
    MissingKey,
    PreconditionFailed,
    problems.CurrencyMismatch,
    problems.InsufficientFunds,
    problems.UnknownAccount,
    problems.ReferenceUsed,
    problems.BalanceOverflow,
)

ROUTES = [
    Route(
        "POST",
        "/transfers",
        transfers.create_transfer,
        Operation(
            body=models.NewTransfer,
            headers=("Idempotency-Key", "Transfer-Precondition"),
            status=201,
            gives=models.Transfer,
            problems=(*_WRITE, *_OF_TRANSFERS),
        ),
    ),
    Route(
        "GET",
        "/transfers",
        transfers.list_transfers,
        Operation(
            query=models.TransferQuery, gives=models.Page[models.Transfer], problems=(*_READ, InvalidRequest)
        ),
    ),
    Route(
        "GET",
        "/transfers/{id}",
        transfers.get_transfer,
        Operation(gives=models.Transfer, problems=(*_READ, problems.NotFound)),
    ),
    Route(
        "POST",
        "/transfer-preconditions",
        transfers.create_precondition,
        Operation(body=models.AccountPair, gives=models.Token, problems=(*_BODY, problems.UnknownAccount)),
    ),
    Route(
        "POST",
        "/accounts",
        accounts.create_account,
        Operation(
            body=models.NewAccount,
            headers=("Idempotency-Key",),
            status=201,
            gives=models.Account,
            etag=True,
            problems=(*_WRITE, problems.AccountExists),
        ),
    ),
    Route(
        "GET",
        "/accounts",
        accounts.list_accounts,
        Operation(
            query=models.PageQuery,
            headers=("If-None-Match",),
            gives=models.Page[models.Account],
            etag=True,
            problems=(*_READ, InvalidRequest),
        ),
    ),
    Route(
        "GET",
        "/accounts/{id}",
        accounts.get_account,
        Operation(
            headers=("If-None-Match",),
            gives=models.Account,
            etag=True,
            problems=(*_READ, problems.UnknownAccount),
        ),
    ),
    Route(
        "PATCH",
        "/accounts/{id}",
        accounts.rename_account,
        Operation(
            body=models.AccountChange,
            headers=("If-Match", "Idempotency-Key"),
            gives=models.Account,
            etag=True,
            problems=(*_WRITE, problems.UnknownAccount, PreconditionFailed, PreconditionRequired),
        ),
    ),
    Route(
        "DELETE",
        "/accounts/{id}",
        accounts.delete_account,
        Operation(
            headers=("If-Match", "Idempotency-Key"),
            status=204,
            problems=(*_WRITE, problems.UnknownAccount, problems.AccountNotEmpty, PreconditionFailed),
        ),
    ),
    Route(
        "GET",
        "/idempotency-keys/{key}",
        keys.get_key,
        Operation(gives=models.KeyRecord, problems=(*_READ, problems.UnknownKey, InFlight)),
    ),
    Route("GET", "/idempotency-policy", keys.get_policy, Operation(gives=dict[str, Any])),
    Route("GET", "/openapi.json", get_openapi, Operation(gives=dict[str, Any])),
    Route("GET", "/health", get_health, Operation(gives=models.Health, problems=(Unavailable,))),
    Route("GET", "/metrics", get_metrics),
    Route("GET", "/", site.get_page),
    Route("GET", "/static/{name}", site.get_file),
]
