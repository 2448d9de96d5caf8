"""Events as they are emitted and stored, and what can go wrong with one."""

import math
import os
import time
from datetime import datetime
from typing import Any, Literal

import msgspec

from onceward.core.errors import OncewardError, SetupError
from onceward.core.keys import check_name
from onceward.core.settings import Duration, seconds
from onceward.core.values import Unfit, plain

DEFAULT_DESTINATION = "default"

EventState = Literal["pending", "held", "parked", "sent", "discarded"]


class Event(msgspec.Struct, frozen=True):
    """An event to emit. Events of one `stream` are sent in order; a relay serves one `destination`."""

    type: str
    data: Any = None
    stream: Any = None
    destination: str = DEFAULT_DESTINATION

    def __repr__(self) -> str:
        return f"<Event {self.type}>"


class Delivery(msgspec.Struct, frozen=True, gc=False):
    """What a relay gives its sender. `id` and `body`, the data as JSON, are the same on each attempt."""

    id: str
    type: str
    body: bytes
    stream: str | None
    attempt: int

    @property
    def data(self) -> Any:
        return msgspec.json.decode(self.body)

    def __repr__(self) -> str:
        return f"<Delivery of {self.type}>"


class EventInfo(msgspec.Struct, frozen=True):
    """A stored event. After `safe_until` the receiver may have forgotten its id. Lists leave `body` out."""

    id: str
    type: str
    destination: str
    stream: str | None
    state: EventState
    attempts: int
    last_error: str | None
    created_at: datetime
    due_at: datetime | None
    safe_until: datetime | None
    body: bytes | None
    sequence: int


class OutboxStats(msgspec.Struct, frozen=True):
    """`backlog` counts the events that wait to be sent, and `lag_s` is the age of the oldest."""

    backlog: int
    lag_s: float
    parked: int


class SendFailed(OncewardError):
    """For a sender to raise. Its message is stored for operators, and `final` parks the event at once."""

    code, title = "send-failed", "The event was not accepted"

    def __init__(self, detail: str, *, final: bool = False, retry_after: Duration = 0) -> None:
        super().__init__(detail)
        self.final, self.delay_s = final, seconds("retry_after", retry_after, least_s=0)


class UnknownEvent(OncewardError):
    status, code, title = 404, "unknown-event", "No such event"


class UnsafeResend(OncewardError):
    status, code, title = 409, "unsafe-resend", "The receiver may have forgotten this event"


def check_label(what: Literal["event type", "destination", "stream"], value: object) -> str:
    most, like = (255, "scope") if what == "stream" else (128, "operation")
    try:
        return check_name(like, value)
    except SetupError:
        raise SetupError(
            f"The {what} must be 1 to {most} printable characters, an integer or a UUID."
        ) from None


def _plain(value: object) -> object:
    return None if type(value) is msgspec.Raw else plain(value, hidden_fields=False)


def _finite(tree: object) -> bool:
    """msgspec would write NaN and infinity as null."""
    if isinstance(tree, dict | list | tuple):
        return all(map(_finite, tree.values() if isinstance(tree, dict) else tree))
    return not isinstance(tree, float) or math.isfinite(tree)


_to_json = msgspec.json.Encoder(enc_hook=_plain).encode


def row_for(event: Event, max_bytes: int) -> dict[str, Any]:
    try:
        body = _to_json(event.data)
    except Unfit as unfit:
        raise SetupError(f"An event's data must be JSON, but it holds {unfit.what}.") from None
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        raise SetupError(f"An event's data must be JSON, and this is not: {type(error).__name__}.") from error
    if b"null" in body and not _finite(msgspec.to_builtins(event.data, enc_hook=_plain)):
        raise SetupError(
            "An event's data holds a float that is not a finite number, which JSON cannot carry."
        )
    if len(body) > max_bytes:
        raise SetupError(f"An event's data is over {max_bytes} bytes. Send less, or raise max_result_bytes.")
    return {
        # The time comes first only so that the index grows at one end.
        "event_id": f"evt_{time.time_ns() // 1_000_000:012x}{os.urandom(12).hex()}",
        "destination": check_label("destination", event.destination),
        "stream": None if event.stream is None else check_label("stream", event.stream),
        "event_type": check_label("event type", event.type),
        "body": body,
    }
