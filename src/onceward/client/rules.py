"""What each answer and each failure proves, and how long to wait before asking again.

An attempt is *open* while it may have taken effect and nobody has said how it ended. An answer speaks for
an earlier open attempt only if the server looked the key up before giving it. A success, a decline and a
replay show that it did. Any other refusal may come from a gateway, a rate limiter, authentication or a
precondition, none of which knows of the key, so it speaks for its own attempt alone.
"""

import random
import re
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from enum import Enum
from typing import NamedTuple

SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "QUERY", "TRACE"})
UNLIMITED = float("inf")

_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 5.0
_SECONDS = re.compile(r"[0-9]+(\.[0-9]+)?")
# Not the shared generator, which applications seed and forked workers would then draw from in step.
_jitter = random.SystemRandom()


class Proof(Enum):
    FINAL = "This is the outcome of the intent, whichever attempt brought it about."
    NOT_THIS_ATTEMPT = "This attempt took no effect. Earlier ones may have."
    NOTHING = "This attempt may have taken effect."


class Verdict(NamedTuple):
    proof: Proof
    repeats: float = 0
    """How often one call tries again after this same result. The deadline bounds it too."""


UNSENT = Verdict(Proof.NOT_THIS_ATTEMPT, UNLIMITED)
UNSENDABLE = Verdict(Proof.NOT_THIS_ATTEMPT)
LOST = Verdict(Proof.NOTHING, UNLIMITED)
BROKEN = Verdict(Proof.NOTHING)


def judge(status: int, headers: Mapping[str, str], *, keyed: bool, in_doubt: bool) -> Verdict:
    """`in_doubt` says that an earlier attempt of this intent is open."""
    if keyed and headers.get("Idempotent-Replayed", "").strip().lower() in ("true", "?1"):
        if status >= 500:
            # A recorded crash never changes, and does not say what was done before it.
            return BROKEN
        if status not in (301, 307, 308):
            return Verdict(Proof.FINAL)
    if status < 300 or status in (303, 402):
        return Verdict(Proof.FINAL)
    if status in (408, 425, 429):
        return UNSENT
    if status == 500:
        # More often a bug than an outage, so not worth the whole deadline.
        return Verdict(Proof.NOTHING, 2)
    if status > 500 and status not in (501, 505, 511):
        # Even a 503: proxies send it for a connection that broke, and servers for a commit in doubt.
        return LOST
    if keyed and status == 409 and (in_doubt or "Retry-After" in headers):
        # In flight. Not every server adds Retry-After; a true conflict comes back as a replay next time.
        return LOST
    if in_doubt:
        # A handler's 302, 404 or 410 is recorded, and a gateway's is not: asking again tells them apart.
        return Verdict(Proof.NOT_THIS_ATTEMPT, 1 if status in (302, 404, 410) else 0)
    return Verdict(Proof.FINAL if status in (302, 404, 409, 410) else Proof.NOT_THIS_ATTEMPT)


def retry_after_s(headers: Mapping[str, str]) -> float:
    """The wait that the server asks for. Zero if it asks for none, or unreadably."""
    value = headers.get("Retry-After", "").strip()
    if _SECONDS.fullmatch(value):
        return float(value)
    until = _timestamp(value)
    if until is None:
        return 0
    # A date is on the server's clock, which need not agree with ours.
    return max(0, until - (_timestamp(headers.get("Date", "")) or time.time()))


def backoff_s(attempts: int) -> float:
    ceiling_s = min(_MAX_BACKOFF_S, _FIRST_BACKOFF_S * 2 ** min(attempts - 1, 16))
    return _jitter.uniform(ceiling_s / 2, ceiling_s)


def _timestamp(http_date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(http_date)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError, OverflowError:
        return None
