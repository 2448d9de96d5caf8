"""What Onceward counts and measures. No name or label here depends on a key, a caller or a body."""

from collections.abc import Sequence
from typing import Literal, Protocol

from onceward.core.records import Claim, Record

COUNTERS = {
    "runs": "Operations that ran and committed.",
    "replays": "Retries answered from a record.",
    "mismatches": "Keys reused with other parameters.",
    "waits": "Callers that waited for a key in flight.",
    "in_flight": "Callers refused because their key stayed in flight.",
    "retries": "Transactions run again after a serialization failure or a deadlock.",
    "unknown_commits": "Commits whose outcome the database did not confirm.",
    "overloads": "Callers refused because the queue for the database was full or too slow.",
    "purged": "Expired records removed.",
    "resumes": "Operations resumed after an interrupted attempt.",
    "completer_finished": "Abandoned operations that a completer finished.",
    "fenced": "Workers stopped because their lease had passed to another.",
    "parked": "Operations parked because a repeat was not known to be safe.",
    "resolved": "Unfinished operations resolved by the application or an operator.",
    "events_sent": "Events delivered.",
    "send_failures": "Deliveries of an event that failed.",
    "events_parked": "Events parked after their last attempt.",
}
GAUGES = {
    "parked_operations": "Operations that await reconciliation.",
    "parked_events": "Events that await a resend or a discard.",
    "outbox_backlog": "Events that wait to be sent.",
    "outbox_lag_seconds": "Age of the oldest event that waits to be sent.",
    "purge_lag_seconds": "Time since the oldest record still stored expired.",
}

Ending = Literal["committed", "rolled-back", "nothing-to-do", "unknown"]


class Trace(Protocol):
    """Follows one attempt at a transaction, from its place in the queue."""

    def claimed(self, claims: Sequence[Claim], found: Sequence[Record | None]) -> None: ...

    def end(self, ending: Ending) -> None: ...
