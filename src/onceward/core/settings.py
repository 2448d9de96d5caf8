"""The options of `Onceward` and `AsyncOnceward`, checked once."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, Self, TypedDict, Unpack, get_args

from onceward.core.errors import SetupError

Duration = float | timedelta
Isolation = Literal["read-committed", "repeatable-read", "serializable"]

_CENTURY_S = 100 * 365 * 86400


class Options(TypedDict, total=False):
    retention: Duration
    wait: Duration
    claim_timeout: Duration
    lock_timeout: Duration
    queue_timeout: Duration
    max_queue: int
    max_held_bytes: int
    max_attempts: int
    max_result_bytes: int
    pool_size: int
    isolation: Isolation | None
    claim: Literal["auto", "index"]
    secret: str | bytes | Sequence[str | bytes] | None


def seconds(name: str, duration: Duration, *, least_s: float = 0.001) -> float:
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float) or not least_s <= value <= _CENTURY_S:
        raise SetupError(
            f"{name} must be a timedelta or seconds, from {least_s:g} s to 100 years; got {duration!r}."
        )
    return value


def milliseconds(name: str, duration: Duration) -> int:
    return round(seconds(name, duration) * 1000)


def count(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise SetupError(f"{name} must be a whole number above zero; got {value!r}.")
    return value


def refuse_unknown(given: object, known: type) -> None:
    """A misspelt option would otherwise leave its default in force."""
    assert isinstance(given, dict)
    if unknown := given.keys() - known.__annotations__.keys():
        raise SetupError(
            f"Unknown option {min(unknown)}. The options are {', '.join(known.__annotations__)}."
        )


@dataclass(frozen=True, slots=True)
class Settings:
    retention_ms: int
    wait_s: float
    claim_timeout_ms: int
    lock_timeout_ms: int
    queue_timeout_s: float
    max_queue: int
    max_held_bytes: int
    max_attempts: int
    max_result_bytes: int
    pool_size: int
    isolation: Isolation | None
    claim: Literal["auto", "index"]

    @classmethod
    def of(cls, **options: Unpack[Options]) -> Self:
        refuse_unknown(options, Options)
        isolation = options.get("isolation")
        if isolation is not None and isolation not in get_args(Isolation):
            raise SetupError(f"isolation must be one of {', '.join(get_args(Isolation))}; got {isolation!r}.")
        claim = options.get("claim", "auto")
        if claim not in ("auto", "index"):
            raise SetupError(f"claim must be auto or index; got {claim!r}.")
        return cls(
            retention_ms=milliseconds("retention", options.get("retention", timedelta(hours=24))),
            wait_s=seconds("wait", options.get("wait", 1), least_s=0),
            claim_timeout_ms=_timeout_ms("claim_timeout", options.get("claim_timeout", 20)),
            lock_timeout_ms=_timeout_ms("lock_timeout", options.get("lock_timeout", 5)),
            queue_timeout_s=seconds("queue_timeout", options.get("queue_timeout", 20)),
            max_queue=count("max_queue", options.get("max_queue", 2048)),
            max_held_bytes=count("max_held_bytes", options.get("max_held_bytes", 256 << 20)),
            max_attempts=count("max_attempts", options.get("max_attempts", 10)),
            max_result_bytes=count("max_result_bytes", options.get("max_result_bytes", 1 << 20)),
            pool_size=count("pool_size", options.get("pool_size", 10)),
            isolation=isolation,
            claim=claim,
        )


def _timeout_ms(name: str, duration: Duration) -> int:
    return min(milliseconds(name, duration), 2**31 - 1)  # databases keep timeouts in 32 bits
