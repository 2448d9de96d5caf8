"""What the trials share: sending within the write limit, retrying as a client would, and judging."""

import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import httpx

from onceward.check.body import UNIQUE, reference_field
from onceward.check.effects import Effects
from onceward.check.identity import Identity
from onceward.check.options import Options
from onceward.check.redact import Redactor
from onceward.check.report import Broken, CannotTell
from onceward.check.server import Server
from onceward.check.wire import Answer, Wire

_MAX_RETRIES = 12
_BACKOFF = 1.6
_ANNOUNCED_RETRY = 6
# How long a key may stay busy after its answer, before "busy" is taken to mean "duplicate".
_BRIEF_SECONDS = 3.0


@dataclass(frozen=True)
class Operation:
    """One intent. Sending it again is a retry."""

    key: str | None
    body: bytes
    unique: str
    caller: httpx.Headers


@dataclass
class Notes:
    """What the current trial has seen."""

    evidence: list[str] = field(default_factory=list)
    departures: list[str] = field(default_factory=list)

    def depart(self, departure: str) -> None:
        if departure not in self.departures:
            self.departures.append(departure)


class Session:
    def __init__(
        self, options: Options, wire: Wire, server: Server | None, progress: Callable[[str], None]
    ) -> None:
        self.options, self.server, self._wire, self.progress = options, server, wire, progress
        self.redactor = Redactor(
            [options.headers, options.other_headers or httpx.Headers(), options.effects_headers],
            [options.url, *([options.effects] if options.effects else [])],
            options.data,
        )
        self.effects = self.effects_seen_by(options.headers)
        self.notes = Notes()
        self.writes_sent = 0
        self._lock = threading.Lock()
        # Learned by the opening.
        self.quotes_keys = False
        self.refuses_retries = False
        self.identity = Identity()
        self.step = Decimal(0)
        self.latency_seconds = 0.0

    def effects_seen_by(self, caller: httpx.Headers) -> Effects | None:
        url = self.options.effects
        return Effects(url, caller, self.options, self._wire, self.redactor) if url else None

    def spell(self, key: str) -> str:
        return f'"{key}"' if self.quotes_keys else key

    def operation(self, template: bytes | None = None, **changes: Any) -> Operation:
        unique = uuid.uuid4().hex[-16:]
        body = (self.options.data if template is None else template).replace(UNIQUE, unique.encode())
        return replace(
            Operation(self.spell(str(uuid.uuid4())), body, unique, self.options.headers), **changes
        )

    def send(self, operation: Operation, label: str, **faults: Any) -> Answer:
        with self._lock:
            if self.writes_sent >= self.options.max_writes:
                raise CannotTell(
                    f"the limit of {self.options.max_writes} writes is used up; see --max-writes"
                )
            self.writes_sent += 1
        headers = operation.caller.copy()
        if operation.key is not None:
            headers[self.options.key_header] = operation.key
        request = httpx.Request(
            self.options.method, self.options.url, headers=headers, content=operation.body
        )
        answer = self._wire.exchange(request, **faults)
        key = "no key" if operation.key is None else "key " + operation.key.strip('"')[:8]
        self.notes.evidence.append(f"{label}, {key}: {self.quote(answer)}")
        return answer

    def quote(self, answer: Answer) -> str:
        return self.redactor.excerpt(str(answer))

    def attempt(self, operation: Operation, label: str) -> Answer:
        """Sends once, and again only while the server asks for that."""
        return self._persist(operation, label, busy_seconds=0, through_errors=False)

    def follow(self, operation: Operation, label: str) -> Answer:
        """Sends a request that the server may file under the key that it has just answered.

        A lock can outlast its answer, and the 409 of that moment would hide what the server does next.
        """
        return self._persist(operation, label, busy_seconds=_BRIEF_SECONDS, through_errors=False)

    def perform(self, operation: Operation, label: str = "request") -> Answer:
        """Sends a new operation that the trial needs to succeed."""
        return self.require(self.attempt(operation, label))

    def require(self, answer: Answer) -> Answer:
        if not answer.ok:
            raise CannotTell(f"a new request got {self.quote(answer)}{self._advice(answer)}")
        return answer

    def retry(
        self, operation: Operation, label: str = "retry", *, busy_seconds: float = _BRIEF_SECONDS
    ) -> Answer:
        """Retries a finished operation, or waits up to `busy_seconds` for one that may be in flight."""
        return self._persist(operation, label, busy_seconds=busy_seconds, through_errors=True)

    def _persist(
        self, operation: Operation, label: str, *, busy_seconds: float, through_errors: bool
    ) -> Answer:
        started, patience_seconds = time.monotonic(), self.options.patience_seconds
        answer, sent_seconds = self.send(operation, label), 0.0
        for retries_left in reversed(range(_MAX_RETRIES)):
            invited = answer.status == 429 or "retry-after" in answer.headers
            if answer.unavailable and (invited or through_errors):
                limit_seconds = patience_seconds
            elif answer.in_flight:
                limit_seconds = patience_seconds if invited else min(busy_seconds, patience_seconds)
            else:
                break
            elapsed_seconds = time.monotonic() - started
            # A 409 speaks of when it was sent, however late a stalled checker reads it.
            if (sent_seconds if answer.in_flight else elapsed_seconds) >= limit_seconds:
                break
            if retries_left == _ANNOUNCED_RETRY and limit_seconds > _BRIEF_SECONDS:
                self.progress(f"  still no result for a key; retrying for up to {limit_seconds:.0f} s")
            # The pauses grow so that the last retry falls on the limit.
            pause_seconds = max(limit_seconds / _BACKOFF**retries_left - elapsed_seconds, 0.05)
            if self.refuses_retries and answer.in_flight and limit_seconds <= _BRIEF_SECONDS:
                pause_seconds = limit_seconds  # one resend: every retry gets 409, and writes are limited
            left_seconds = max(limit_seconds - elapsed_seconds, 0)
            time.sleep(min(max(pause_seconds, answer.retry_after_seconds), left_seconds))
            sent_seconds = time.monotonic() - started
            answer = self.send(operation, label)
        return answer

    def _advice(self, answer: Answer) -> str:
        if answer.status in (401, 403):
            second = ", and the second caller's with --other-header" if self.options.other_headers else ""
            return f"; give credentials with --header{second}"
        if answer.status in (301, 302, 307, 308):
            return "; redirects are not followed, so give the final URL"
        if answer.status == 402:
            return "; use a smaller amount, or add funds"
        name = None if self.options.has_unique else reference_field(self.options.data)
        if answer.status in (400, 409, 422) and name:
            return f"; if {name} must be new each time, put {UNIQUE.decode()} in its value"
        return ""

    def count(self, expected: int, *, patient: bool = False) -> Decimal | None:
        """The effects since the last count, or None without --effects."""
        if self.effects is None:
            return None
        distance = self.effects.moved(lambda distance: distance / self.step >= expected, patient=patient)
        self.note_count(distance)
        return distance / self.step

    def note_count(self, distance: Decimal) -> None:
        assert self.effects
        after = self.effects.value
        self.notes.evidence.append(f"--effects went from {plain(after - distance)} to {plain(after)}")

    def expect(self, expected: int, subject: str) -> None:
        self.judge_count(self.count(expected), expected, subject)

    def judge_count(self, counted: Decimal | None, expected: int, subject: str) -> None:
        """Blames the server for a wrong count only once the count itself has proved sound."""
        if counted is None or counted == expected:
            return
        assert self.effects
        if counted < 0 or counted != counted.to_integral_value() or self.effects.moved(thorough=True):
            raise CannotTell(
                "the --effects count moved in a way that the requests do not explain; count something that "
                "only this check changes, and raise --settle if effects come late"
            )
        if counted < expected:
            self.require_live_count()
        kind = "repeated" if counted > expected else "missing"
        effects = "effect" if counted == 1 else "effects"
        raise Broken(f"{kind} effect: {subject} had {plain(counted)} {effects}, not {expected}")

    def require_live_count(self, template: bytes | None = None) -> None:
        assert self.effects
        self.perform(self.operation(template), "control")
        if not self.effects.moved(bool):
            raise CannotTell(
                "the --effects count has stopped moving; if it is a list, it may be cut to one page"
            )

    def judge_retry(self, first: Answer, retry: Answer, subject: str) -> None:
        """Judges one operation that is known to have succeeded, by its effects and by its retry's answer."""
        self.expect(1, subject)
        self.judge_replay(first, retry)

    def judge_replay(self, first: Answer, retry: Answer) -> None:
        if retry.unavailable or (retry.in_flight and "retry-after" in retry.headers):
            raise CannotTell(f"the retry still got {self.quote(retry)}; see --patience")
        if not retry.ok:
            self.notes.depart(f"a retry is refused with {retry.status}; the draft replays the first answer")
            return
        same = self.identity.same(first, retry)
        if same is False:
            name = self.redactor.excerpt(str(self.identity))
            raise Broken(f"repeated effect, or another request's answer: one key got more than one {name}")
        if same is None and self.effects is None:
            raise CannotTell("the answers do not show whether the work was repeated; give --effects")


def plain(number: Decimal) -> str:
    return f"{number.normalize():f}"
