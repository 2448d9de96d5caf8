"""What a caller is told when the database fails an attempt before its commit."""

from onceward.core.errors import OncewardError, SetupError, Unavailable
from onceward.core.ports import Fault
from onceward.core.transaction import ended_early


class Contended(Unavailable):
    """A lock was not granted in time. Other work, which does not need it, may still succeed."""


def unreachable() -> Unavailable:
    return Unavailable(
        "The database connection was lost or timed out, and this attempt committed nothing. "
        "Retry under the same key."
    )


def explain(fault: Fault | None, ours: bool) -> OncewardError | None:
    """None if the error itself should reach the caller. `ours`: Onceward's own statement raised it."""
    if fault is Fault.LOST:
        return unreachable()
    if fault is Fault.CONTENDED:
        return Contended("The database was locked for too long. Nothing changed; retry under the same key.")
    if fault is Fault.FORBIDDEN:
        return ended_early()
    if ours and fault is Fault.NO_SCHEMA:
        return SetupError(
            "Onceward's tables are missing. Call once.migrate(), or run `onceward migrate --library`."
        )
    if ours and fault is Fault.ABORTED:
        return SetupError(
            "The protected work caught a database error and went on, but the database had already failed "
            "the transaction. Put the statement that may fail in a nested transaction."
        )
    return None
