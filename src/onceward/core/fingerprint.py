"""Whether a retry asks for the same thing as the first attempt.

Fingerprints are stored, so nothing here may change what version 1 gives; docs/formats.md defines it.
Where there is doubt, two requests differ: a needless 422 is seen, and a wrong replay is not.
"""

from collections.abc import Collection, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from hashlib import sha256
from math import isfinite
from typing import Any
from uuid import UUID

from onceward.core.canonical_forms import canonical_form, canonical_multipart
from onceward.core.canonical_json import Omissions, canonical_json, canonical_number, omissions
from onceward.core.errors import InvalidRequest
from onceward.core.values import MAX_DEPTH, TEMPORAL, Unfit, duration_parts, plain

_VERSION = b"\x01"
_PLAIN_INTEGER_LIMIT = 10**20
_CONTAINERS = frozenset({dict, list, tuple, set, frozenset})
_BEFORE_JSON = b"\xef\xbb\xbf \t\r\n"


class Fingerprint(bytes):
    """One version byte, then a SHA-256 digest."""

    __slots__ = ()


def fingerprint_request(
    method: str, path: str, query: bytes, content_type: str, body: bytes, *, exclude: Sequence[str] = ()
) -> Fingerprint:
    """The fingerprint of an HTTP request, without the fields that `exclude` names."""
    names, paths = _exclusions(exclude if isinstance(exclude, str) else tuple(exclude))
    kind, content = _canonical_body(content_type, body, names, paths)
    verb, target = method.encode("utf-8", "surrogatepass").upper(), path.encode("utf-8", "surrogatepass")
    fields = canonical_form(query, names) if query else b""
    digest = sha256(
        b"request %d:%b%d:%b%d:%b%b:" % (len(verb), verb, len(target), target, len(fields), fields, kind)
    )
    digest.update(content)
    return Fingerprint(_VERSION + digest.digest())


def fingerprint_payload(payload: object) -> Fingerprint:
    """The fingerprint of a Python value. A `Fingerprint` stands for itself."""
    if type(payload) is Fingerprint:
        return payload
    try:
        text = "payload " + _spell(payload, 0)
    except Unfit as unfit:
        raise InvalidRequest(unfit.describe("payload")) from None
    return Fingerprint(_VERSION + sha256(text.encode(errors="surrogatepass")).digest())


@lru_cache(maxsize=1024)
def _exclusions(exclude: str | tuple[str, ...]) -> tuple[frozenset[bytes], Omissions]:
    names = frozenset(name.encode() for name in ([exclude] if isinstance(exclude, str) else exclude))
    return names, omissions(names)


def _canonical_body(
    content_type: str, body: bytes, names: frozenset[bytes], paths: Omissions
) -> tuple[bytes, bytes | bytearray]:
    if not body:
        return b"bytes", body
    media_type = content_type.partition(";")[0].strip(" \t").lower()
    is_form = media_type == "application/x-www-form-urlencoded"
    if (
        media_type == "application/json"
        or media_type.endswith("+json")
        # `curl -d` calls everything a form, and some clients name no type. Applications read both as JSON.
        or ((is_form or not media_type) and body.lstrip(_BEFORE_JSON).startswith((b"{", b"[")))
    ) and (document := canonical_json(body, paths)):
        return b"json", document
    if is_form:
        return b"form", canonical_form(body, names)
    if media_type.startswith("multipart/"):
        parts = canonical_multipart(content_type, body, names)
        if parts is not None:
            return b"multipart", parts
    return b"bytes", body


def _spell(value: Any, depth: int) -> str:
    """Each spelling starts with its type and shows where it ends, so joining them is unambiguous."""
    kind = type(value)
    if kind is str:
        return f"s{len(value)}:{value}"
    if kind is int:
        if -_PLAIN_INTEGER_LIMIT < value < _PLAIN_INTEGER_LIMIT:
            return f"n{value};"
        return _spell(Decimal(value), depth)  # Python limits the length of str(int).
    if kind in _CONTAINERS:
        if depth >= MAX_DEPTH:
            raise Unfit.too_deep(value)
        if kind is dict:
            return _spell_dict(value, depth + 1)
        items = _spell_items(value, depth + 1)
        return f"[{''.join(items)}]" if kind is list or kind is tuple else f"<{''.join(sorted(items))}>"
    if value is None:
        return "N"
    if kind is bool:
        return "T" if value else "F"
    if kind is float:
        return f"n{canonical_number(repr(value)) if isfinite(value) else repr(value)};"
    if kind is Decimal:
        if value.is_finite():
            return f"n{canonical_number(str(value))};"
        return "nnan;" if value.is_nan() else _spell(float(value), depth)
    if kind is UUID:
        return f"u{value.hex}"
    if kind is bytes:
        return f"b{sha256(value).hexdigest()}"
    if isinstance(value, TEMPORAL):
        return _spell_temporal(value)
    return _spell(plain(value, hidden_fields=True), depth)


def _spell_dict(mapping: dict[Any, Any], depth: int) -> str:
    entries = []
    try:
        for key, item in mapping.items():
            # The commonest keys skip the call.
            name = f"s{len(key)}:{key}" if type(key) is str else _spell(key, depth)
            entries.append(name + _spell(item, depth))
    except Unfit as unfit:
        unfit.at_key(key)
        raise
    entries.sort()
    return f"{{{''.join(entries)}}}"


def _spell_items(items: Collection[object], depth: int) -> list[str]:
    spelled: list[str] = []
    try:
        for item in items:
            spelled.append(_spell(item, depth))
    except Unfit as unfit:
        unfit.at_index(len(spelled))
        raise
    return spelled


def _spell_temporal(value: date | time | timedelta) -> str:
    if isinstance(value, timedelta):
        return f"p{_microseconds(*duration_parts(value))};"
    if not isinstance(value, datetime | time):
        return f"d{value.toordinal()};"
    letter, days = ("m", value.toordinal()) if isinstance(value, datetime) else ("t", 0)
    clock = _microseconds(days, value.hour * 3600 + value.minute * 60 + value.second, value.microsecond)
    offset = value.utcoffset()
    if offset is None:
        return f"{letter}{clock};"
    return f"{letter}{clock - _microseconds(*duration_parts(offset))}Z;"


def _microseconds(days: int, seconds: int, microseconds: int) -> int:
    return (days * 86_400 + seconds) * 1_000_000 + microseconds
