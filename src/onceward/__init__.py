"""Idempotency keys and preconditions that commit in your own transaction."""

from onceward.api import AsyncBatcher, AsyncOnceward, Batcher, Onceward
from onceward.core.batch import Item
from onceward.core.errors import (
    InFlight,
    InvalidKey,
    InvalidRequest,
    KeyReused,
    MissingKey,
    OncewardError,
    OutcomeUnknown,
    PreconditionFailed,
    PreconditionRequired,
    ReplayForbidden,
    RequestTooLarge,
    ResultErased,
    ResultNotStorable,
    SetupError,
    Unavailable,
)
from onceward.core.records import Answer, KeyInfo, Outcome
from onceward.core.tokens import Preconditions
from onceward.db.keys import StoredKey
from onceward.db.migrate import Migrations

__all__ = [
    "Answer",
    "AsyncBatcher",
    "AsyncOnceward",
    "Batcher",
    "InFlight",
    "InvalidKey",
    "InvalidRequest",
    "Item",
    "KeyInfo",
    "KeyReused",
    "Migrations",
    "MissingKey",
    "Onceward",
    "OncewardError",
    "Outcome",
    "OutcomeUnknown",
    "PreconditionFailed",
    "PreconditionRequired",
    "Preconditions",
    "ReplayForbidden",
    "RequestTooLarge",
    "ResultErased",
    "ResultNotStorable",
    "SetupError",
    "StoredKey",
    "Unavailable",
]
