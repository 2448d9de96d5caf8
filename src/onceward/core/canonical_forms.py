"""One spelling for each query, form and multipart body.

The results are hashed into stored fingerprints. That is why the splitting is done here: what a
general parser accepts and repairs changes from one release to the next.
"""

import re
from collections.abc import Container, Iterable
from hashlib import sha256
from operator import itemgetter
from urllib.parse import unquote_to_bytes

from onceward.core.errors import InvalidRequest

MAX_FIELDS = 100_000
MAX_PARTS = 10_000

_MAX_HEAD_BYTES = 16_384
_MAX_HEADERS = _MAX_PARAMETERS = 16
_UNQUOTE_STEP_BYTES = 65_536

_PARAMETER = re.compile(rb';[ \t]*([^=; \t]+)[ \t]*=[ \t]*(?:"((?:[^"\\]|\\.)*)"|([^;" \t]*))[ \t]*')
_LINE_END = re.compile(rb"[ \t]*(\r?\n)")

_Pairs = list[tuple[bytes, bytes]]


def canonical_form(text: bytes, omit: Container[bytes]) -> bytes:
    """The fields of a query or an `application/x-www-form-urlencoded` body."""
    if text.count(b"&") >= MAX_FIELDS:
        raise InvalidRequest(f"The form or query has more than {MAX_FIELDS} fields.")
    fields = []
    for field in text.replace(b"+", b" ").split(b"&"):
        if field:
            name, _, value = field.partition(b"=")
            if 0x25 in field:
                name, value = _unquote(name), _unquote(value)
            if name not in omit:
                fields.append((name, value))
    return _by_name(fields)


def canonical_multipart(content_type: str, body: bytes, omit: Container[bytes]) -> bytes | None:
    """The parts of a multipart body, or None if it is malformed."""
    try:
        _, parameters = _split_header(content_type.encode(errors="surrogatepass"))
        parts = _read_parts(body, b"--" + _only(b"boundary", parameters))
    except ValueError:
        return None
    return _by_name(part for part in parts if part[0] not in omit)


def _by_name(pairs: Iterable[tuple[bytes, bytes]]) -> bytes:
    # The sort is stable: values of one name are a list, whose order counts.
    ordered = sorted(pairs, key=itemgetter(0))
    return b"".join([b"%d:%b%d:%b" % (len(name), name, len(value), value) for name, value in ordered])


def _unquote(text: bytes) -> bytes:
    # In steps, since the library makes several objects for each escape.
    pieces, start = [], 0
    while (end := text.find(b"%", start + _UNQUOTE_STEP_BYTES)) >= 0:
        pieces.append(unquote_to_bytes(text[start:end]))
        start = end
    return b"".join(pieces) + unquote_to_bytes(text[start:])


def _read_parts(body: bytes, delimiter: bytes) -> _Pairs:
    position = len(delimiter) + (0 if body.startswith(delimiter) else body.index(b"\n" + delimiter) + 1)
    parts: _Pairs = []
    while not body.startswith(b"--", position):
        line_end = _LINE_END.match(body, position)
        if line_end is None:
            raise ValueError("text after a boundary")
        if len(parts) == MAX_PARTS:
            raise InvalidRequest(f"The multipart body has more than {MAX_PARTS} parts.")
        newline, start = line_end[1], line_end.end()
        end = body.index(newline + delimiter, start)
        # Searching from the boundary's own line end finds an empty head too.
        blank = body.index(newline * 2, line_end.start(1), min(end + len(newline), start + _MAX_HEAD_BYTES))
        name, head = _read_head(body[start:blank].splitlines())
        content = memoryview(body)[blank + 2 * len(newline) : end]
        parts.append((name, sha256(content).digest() + head))
        position = end + len(newline) + len(delimiter)
    if body.find(delimiter, position) >= 0:
        raise ValueError("parts after the last boundary, which a lenient parser would read")
    return parts


def _read_head(lines: list[bytes]) -> tuple[bytes, bytes]:
    """A part's name, and its headers in canonical form."""
    if len(lines) > _MAX_HEADERS:
        raise ValueError("too many headers")
    name, headers = b"", []
    for line in lines:
        header, value = line.split(b":", 1)
        header, value = header.lower(), value.strip(b" \t")
        if header == b"content-disposition":
            kind, parameters = _split_header(value)
            value = b"%b;%b" % (kind, _by_name(parameters))
            if kind == b"form-data":
                name = _only(b"name", parameters)
        headers.append((header, value))
    return name, _by_name(headers)


def _split_header(value: bytes) -> tuple[bytes, _Pairs]:
    value = value.rstrip(b"; \t")
    kind = value.partition(b";")[0]
    position = len(kind)
    parameters: _Pairs = []
    while position < len(value):
        parameter = _PARAMETER.match(value, position)
        if parameter is None or len(parameters) == _MAX_PARAMETERS:
            raise ValueError("malformed parameters")
        parameters.append((parameter[1].lower(), parameter[2] or parameter[3] or b""))
        position = parameter.end()
    return kind.strip(b" \t").lower(), parameters


def _only(wanted: bytes, parameters: _Pairs) -> bytes:
    [value] = [value for name, value in parameters if name == wanted]  # Or else a ValueError.
    return value
