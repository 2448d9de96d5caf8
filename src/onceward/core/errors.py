"""Every error, with the HTTP status and RFC 9457 problem type that it stands for."""

from typing import Any, ClassVar


class OncewardError(Exception):
    """The message says what went wrong and what to do. It never holds a credential or a body."""

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal"
    title: ClassVar[str] = "Internal error"
    retry_after_s: ClassVar[int | None] = None

    def problem(self) -> dict[str, Any]:
        return {
            "type": f"urn:onceward:{self.code}",
            "title": self.title,
            "status": self.status,
            "detail": str(self),
        }


# The caller's fault.


class MissingKey(OncewardError):
    status, code, title = 400, "missing-key", "Idempotency key required"


class InvalidKey(OncewardError):
    status, code, title = 400, "invalid-key", "Invalid idempotency key"


class InvalidRequest(OncewardError):
    status, code, title = 400, "invalid-request", "Invalid request"


class ReplayForbidden(OncewardError):
    status, code, title = 403, "replay-forbidden", "Replay not authorised"


class ResultErased(OncewardError):
    status, code, title = 410, "result-erased", "The recorded answer was erased"


class PreconditionFailed(OncewardError):
    status, code, title = 412, "precondition-failed", "Precondition failed"


class RequestTooLarge(OncewardError):
    status, code, title = 413, "request-too-large", "Request body too large"


class KeyReused(OncewardError):
    status, code, title = 422, "key-reused", "Idempotency key reused"


class PreconditionRequired(OncewardError):
    status, code, title = 428, "precondition-required", "Precondition required"


# Nobody's fault: retry under the same key.


class InFlight(OncewardError):
    status, code, title, retry_after_s = 409, "in-flight", "Request in flight", 1


class Unavailable(OncewardError):
    """The database is unreachable, overloaded or contended. This attempt committed nothing."""

    status, code, title, retry_after_s = 503, "unavailable", "Temporarily unavailable", 1


class OutcomeUnknown(OncewardError):
    """The attempt may or may not have taken effect. A retry under `key` finds out."""

    status, code, title, retry_after_s = 503, "outcome-unknown", "Outcome unknown", 1

    def __init__(self, detail: str, key: str | None = None) -> None:
        super().__init__(detail)
        self.key = key


# The application's fault.


class SetupError(OncewardError):
    code, title = "setup", "Onceward is set up wrongly"


class ResultNotStorable(OncewardError):
    code, title = "result-not-storable", "The answer cannot be recorded"
