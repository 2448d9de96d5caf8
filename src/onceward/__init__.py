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
from onceward.hops.events import (
    Delivery,
    Event,
    EventInfo,
    OutboxStats,
    SendFailed,
    UnknownEvent,
    UnsafeResend,
)
from onceward.hops.inbox import AsyncConsumer, Consumer, InvalidMessage, Message
from onceward.hops.outbox import AsyncOutbox, Outbox
from onceward.hops.relay import AsyncRelay, Relay
from onceward.hops.steps import AsyncSteps, Steps
from onceward.hops.unfinished import Unfinished

__all__ = [
    "Answer",
    "AsyncBatcher",
    "AsyncConsumer",
    "AsyncOnceward",
    "AsyncOutbox",
    "AsyncRelay",
    "AsyncSteps",
    "Batcher",
    "Consumer",
    "Delivery",
    "Event",
    "EventInfo",
    "InFlight",
    "InvalidKey",
    "InvalidMessage",
    "InvalidRequest",
    "Item",
    "KeyInfo",
    "KeyReused",
    "Message",
    "Migrations",
    "MissingKey",
    "Onceward",
    "OncewardError",
    "Outbox",
    "OutboxStats",
    "Outcome",
    "OutcomeUnknown",
    "PreconditionFailed",
    "PreconditionRequired",
    "Preconditions",
    "Relay",
    "ReplayForbidden",
    "RequestTooLarge",
    "ResultErased",
    "ResultNotStorable",
    "SendFailed",
    "SetupError",
    "Steps",
    "StoredKey",
    "Unavailable",
    "Unfinished",
    "UnknownEvent",
    "UnsafeResend",
]
