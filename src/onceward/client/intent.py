"""One thing that a caller wants done. It rides on the request object, through redirects and auth flows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from onceward.core.keys import parse_key

# The name of the intent on a request, and of the key on a response.
SLOT = "onceward"


@dataclass(eq=False)
class Intent:
    key: str
    header: str
    """The key as it goes on the wire. A caller's spelling is kept."""
    generated: bool
    open_attempts: int = 0
    """Attempts that may have taken effect. Counted before sending, so that cancellation counts too."""
    settled: bool = False
    body_spent: bool = False


def intent_for(headers: Sequence[str], earlier: Intent | None) -> Intent:
    """The intent of a request with these `Idempotency-Key` headers, which may have been sent before."""
    key = parse_key(headers)
    if earlier is not None and key in (None, earlier.key):
        if not earlier.settled:
            return earlier
        if not earlier.generated:
            return Intent(earlier.key, earlier.header, generated=False)
    elif key is not None:
        return Intent(key, headers[0].strip(" \t"), generated=False)
    # Bare, because more servers read that form than the quoted one.
    fresh = str(uuid4())
    return Intent(fresh, fresh, generated=True)


def key_of(message: Any) -> str | None:
    """The key under which a request or response of httpx or requests was sent. None if it had none."""
    # httpx has a place for such things. In requests, only the hooks survive the copy that a redirect makes.
    found = getattr(message, "extensions", None) or getattr(message, "hooks", None) or vars(message)
    match found.get(SLOT):
        case str(key) | Intent(key=key) | [Intent(key=key)]:
            return key
    return key_of(message.request) if hasattr(message, "status_code") else None
