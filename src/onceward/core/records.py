"""What is claimed, what is stored for it, and what a stored record means for a later attempt."""

from datetime import UTC, datetime
from operator import attrgetter
from typing import Any, Literal, cast

import msgspec

from onceward.core import codec
from onceward.core.errors import InFlight, KeyReused, OutcomeUnknown, ResultErased, ResultNotStorable

Identity = tuple[str, str, str]
State = Literal["busy", "pending", "parked", "completed", "erased"]


class Claim(msgspec.Struct, frozen=True, gc=False):
    scope: str
    operation: str
    key: str
    fingerprint: bytes
    retention_ms: int

    identity = cast(Identity, property(attrgetter("scope", "operation", "key")))


class Record(msgspec.Struct, frozen=True, gc=False):
    """Why a key is not free. `busy` is never stored: it stands for another transaction's lock."""

    state: State
    fingerprint: bytes | None = None
    result: bytes | None = None
    completed_at_ms: int | None = None
    expires_at_ms: int | None = None
    # The server has a synchronous standby, which may not have this record yet.
    unconfirmed: bool = False


BUSY = Record("busy")


class Answer(msgspec.Struct, frozen=True):
    """An HTTP response. As the result of `work`, it is stored and replayed byte for byte."""

    status: int
    headers: list[tuple[str, str]] = []
    body: bytes = b""

    def __repr__(self) -> str:
        return f"Answer(status={self.status}, {len(self.body)} bytes)"


class Outcome[T](msgspec.Struct, frozen=True):
    value: T
    replayed: bool


class KeyInfo(msgspec.Struct, frozen=True):
    """What is known of a key. `value` is None unless `state` is "completed"."""

    state: Literal["in-flight", "parked", "completed", "erased"]
    value: Any = None
    completed_at: datetime | None = None
    expires_at: datetime | None = None


def describe(record: Record) -> KeyInfo:
    if record.state == "busy" or record.state == "pending":
        return KeyInfo("in-flight")
    value = decode_result(record.result) if record.result else None
    return KeyInfo(record.state, value, moment(record.completed_at_ms), moment(record.expires_at_ms))


def moment(epoch_ms: int | None) -> datetime | None:
    return None if epoch_ms is None else datetime.fromtimestamp(epoch_ms / 1000, UTC)


def replay(claim: Claim, record: Record) -> bytes:
    """The stored result that answers `claim`, or the error that says why there is none."""
    if record.fingerprint is not None and record.fingerprint != claim.fingerprint:
        raise KeyReused(
            "This key was already used with other parameters. Repeat the first request unchanged to get "
            "its answer, or use a new key for a new operation."
        )
    if record.state == "erased":
        raise ResultErased("This operation was completed, and its answer has been erased. Do not repeat it.")
    if record.state == "parked":
        raise OutcomeUnknown(
            "An earlier attempt under this key may have taken effect, and awaits reconciliation. "
            "Retry later under the same key; do not use a new one.",
            claim.key,
        )
    if record.result is None:
        raise InFlight("Another attempt under this key is still running. Retry under the same key.")
    return record.result


# A stored result is "V" and typed JSON, or "H", a line of JSON with the status and headers, and the body.
_HEAD = msgspec.json.Decoder(tuple[int, list[tuple[str, str]]])


def encode_result(value: object, max_bytes: int) -> bytes:
    if isinstance(value, Answer):
        size = len(value.body)
        result = b"H%b\n%b" % (msgspec.json.encode((value.status, value.headers)), value.body)
    else:
        result = b"V" + codec.encode(value)
        size = len(result) - 1
    if size > max_bytes:
        raise too_large(max_bytes)
    return result


def decode_result(result: bytes) -> Any:
    if result.startswith(b"H"):
        end = result.index(b"\n")
        return Answer(*_HEAD.decode(result[1:end]), result[end + 1 :])
    return codec.decode(result[1:])


def too_large(max_bytes: int) -> ResultNotStorable:
    return ResultNotStorable(
        f"The answer is over {max_bytes} bytes, too large to record, so any transaction was rolled back. "
        "Return less, or raise max_result_bytes."
    )
