"""A relay's options, and when a failed event is tried again or parked."""

import random
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, Self, TypedDict, Unpack

from onceward.core.errors import SetupError
from onceward.core.settings import Duration, count, refuse_unknown, seconds
from onceward.hops.events import DEFAULT_DESTINATION, SendFailed, check_label

_FIRST_DELAY_S = 0.25
_SHORT_OUTAGE_DELAY_S = 8.0
_LONGEST_DELAY_S = 600.0
_MAX_ERROR_CHARACTERS = 200
_MAX_CONCURRENCY = 1000
_EVENTS_PER_SENDER = 16
_MAX_HELD_EVENTS = 2000


class RelayOptions(TypedDict, total=False):
    destination: str
    receiver_retention: Duration
    give_up_after: Duration
    concurrency: int
    timeout: Duration
    lease: Duration
    poll: Duration


class Failure(NamedTuple):
    error: str
    delay_ms: int | None  # None parks the event


FORGOTTEN = Failure("Not sent again, because the receiver may have forgotten this event's id.", None)


@dataclass(frozen=True, slots=True)
class Policy:
    destination: str
    remembered_s: float
    give_up_s: float
    concurrency: int
    timeout_s: float
    lease_s: float
    poll_s: float

    @classmethod
    def of(cls, **options: Unpack[RelayOptions]) -> Self:
        refuse_unknown(options, RelayOptions)
        remembered_s = seconds("receiver_retention", options.get("receiver_retention", timedelta(hours=24)))
        policy = cls(
            destination=check_label("destination", options.get("destination", DEFAULT_DESTINATION)),
            remembered_s=remembered_s,
            # The other half is the operator's, for a resend that needs no force.
            give_up_s=seconds("give_up_after", options.get("give_up_after", remembered_s / 2), least_s=0),
            concurrency=count("concurrency", options.get("concurrency", 16)),
            timeout_s=seconds("timeout", options.get("timeout", 10)),
            lease_s=seconds("lease", options.get("lease", 10), least_s=0.1),
            poll_s=seconds("poll", options.get("poll", 0.25)),
        )
        if max(policy.give_up_s, policy.timeout_s) >= remembered_s:
            raise SetupError(
                "give_up_after and timeout must be shorter than receiver_retention: "
                "a later attempt could be taken for a new event."
            )
        if policy.concurrency > _MAX_CONCURRENCY:
            raise SetupError(f"concurrency is at most {_MAX_CONCURRENCY}. Run more relays instead.")
        return policy

    @property
    def capacity(self) -> int:
        """How many events a relay holds at most."""
        return min(self.concurrency * _EVENTS_PER_SENDER, _MAX_HELD_EVENTS)

    def after(self, error: BaseException, attempt: int, tried_for_s: float, took_s: float) -> Failure:
        """Delays double up to 8 s, which ends a short outage soon, and then follow the outage's length."""
        told = error if isinstance(error, SendFailed) else None
        if (told and told.final) or tried_for_s >= self.give_up_s:
            return Failure(_summary(error), None)
        ceiling_s = max(_SHORT_OUTAGE_DELAY_S, tried_for_s / 8)
        # Few different delays, because events that share one are rescheduled by one statement.
        delay_s = min(_FIRST_DELAY_S * 2 ** min(attempt - 1, 16), ceiling_s) * random.choice((0.5, 0.75, 1))
        delay_s = max(delay_s - took_s, told.delay_s if told else 0)
        delay_s = min(delay_s, _LONGEST_DELAY_S, self.give_up_s - tried_for_s)
        return Failure(
            _summary(error), round(delay_s * 4) * 250 if delay_s > 1 else round(delay_s * 10) * 100
        )


def _summary(error: BaseException) -> str:
    """Only the type of a foreign error, whose text may quote a URL's password or the event itself."""
    text = str(error) if isinstance(error, SendFailed) else type(error).__name__
    return "".join(each if each.isprintable() else " " for each in text[:_MAX_ERROR_CHARACTERS])
