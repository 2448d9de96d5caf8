"""One spelling for each JSON text. The result is hashed into stored fingerprints, so it never changes.

`_rewrite` is the definition. `_shortcut` gets the same bytes from msgspec many times faster, and
declines any text on which a library could lose something or has a choice of spelling.
"""

import json
import re
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter
from typing import Any

import msgspec

from onceward.core.errors import InvalidRequest

MAX_DEPTH = 128

# By member name: None to leave the member out, or what to leave out inside it.
type Omissions = "dict[bytes, Omissions | None]"

_MAX_PLAIN_DIGITS = 20
_MAX_EXPONENT_DIGITS = 18
# The shortcut builds every value as an object; this keeps those under about 100 MB.
_MAX_SHORTCUT_OBJECTS = 1_000_000
_RUN_BYTES = 65_536


def canonical_json(text: bytes, omit: Omissions) -> bytes | bytearray | None:
    """The canonical spelling of `text`, or None if it is not JSON in UTF-8."""
    text = text.removeprefix(b"\xef\xbb\xbf")
    try:
        return _shortcut(text, omit) or _rewrite(text, omit)
    except ValueError:
        return None


@lru_cache(maxsize=1024)
def omissions(paths: frozenset[bytes]) -> Omissions:
    """Dotted paths as a tree. A dot may also be part of a member's name."""
    inner: dict[bytes, set[bytes]] = {}
    for path in paths:
        for dot in re.finditer(rb"\.", path):
            inner.setdefault(path[: dot.start()], set()).add(path[dot.end() :])
    return {name: omissions(frozenset(rest)) for name, rest in inner.items()} | dict.fromkeys(paths)


def canonical_number(literal: str) -> str:
    """A decimal literal by its exact value: a whole number of up to 20 digits, or else `125e-1`."""
    mantissa, _, power = literal.lower().partition("e")
    whole, _, fraction = mantissa.partition(".")
    padded = (whole + fraction).lstrip("-0")
    digits = padded.rstrip("0")
    if not digits:
        return "0"
    exponent = len(padded) - len(digits) - len(fraction)
    if power:
        size = power.lstrip("+-0") or "0"
        if len(size) > _MAX_EXPONENT_DIGITS:
            return literal  # Arithmetic on it would take quadratic time.
        exponent += -int(size) if power[0] == "-" else int(size)
    sign = "-" if whole[0] == "-" else ""
    if 0 <= exponent <= _MAX_PLAIN_DIGITS - len(digits):
        return sign + digits + "0" * exponent
    return f"{sign}{digits}e{exponent}"


# The definition. It keeps its own stack, and holds only the members of the objects that are open.

_SPACE = rb"[ \t\r\n]*+"
_STRING = rb'"[^"\\\x00-\x1f]*+(?:\\.[^"\\\x00-\x1f]*+)*+"'
_VALUE = re.compile(
    rb"%(space)b(?:(%(string)b)%(space)b:%(space)b)?"
    rb"(?:([\[{])%(space)b"
    rb"|(-?[1-9][0-9]{0,19}+(?![0-9.eE])|true|false|null)"
    rb"|(%(string)b)"
    rb"|(-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?))" % {b"space": _SPACE, b"string": _STRING},
    re.DOTALL,
)
_AFTER_VALUE = re.compile(_SPACE + rb"([,\]}]|\Z)")
_ESCAPES = {code: f"\\u{code:04x}" for code in range(0x20)} | {
    ord(character): "\\" + letter for character, letter in zip('"\\\b\f\n\r\t', '"\\bfnrt', strict=True)
}

type _Members = list[tuple[bytes, bytes]]


def _rewrite(text: bytes, omit: Omissions) -> bytearray:
    if not text.isascii():
        text.decode()
    out = bytearray()
    # Of the innermost open container: its members if it is an object, and where its output starts.
    members: _Members | None = None
    start = position = next_run = 0
    name = b""
    outer: list[tuple[_Members | None, int, bytes, Omissions]] = []
    while True:
        value = _VALUE.match(text, position)
        if value is None:
            raise ValueError("expected a value")
        label, opener, plain, string, number = value.groups()
        position = value.end()
        if (label is None) != (members is None):
            raise ValueError("members have names, and nothing else does")
        if label:
            name, label = _read_string(label)
            out += label + b":"

        if opener:
            if len(outer) == MAX_DEPTH:
                raise InvalidRequest(f"The JSON body is nested more than {MAX_DEPTH} levels deep.")
            empty = b"[]" if opener == b"[" else b"{}"
            if not text.startswith(empty[1:], position):
                outer.append((members, start, name, omit))
                if label and omit:
                    omit = omit.get(name) or {}
                out += opener
                members, start = None if opener == b"[" else [], len(out)
                continue
            out += empty
            position += 1
        else:
            out += plain or (
                _read_string(string)[1] if string else canonical_number(number.decode()).encode()
            )

        while True:
            after = _AFTER_VALUE.match(text, position)
            if after is None:
                raise ValueError("expected a comma or an end")
            mark, position = after[1], after.end()
            if not outer:
                if mark:
                    raise ValueError("text after the value")
                return out
            if members is None:
                out += mark
            else:
                if name not in omit or omit[name] is not None:
                    members.append((name, bytes(out[start:])))
                del out[start:]
            if mark == b",":
                # One try for each stretch of text, so that failures cannot add up.
                if members is None and next_run <= position < len(text) - _RUN_BYTES:
                    next_run = position + _RUN_BYTES // 2
                    position = _copy_run(text, position, out, omit, MAX_DEPTH - len(outer) + 1)
                break
            if mark != (b"]" if members is None else b"}"):
                raise ValueError("unbalanced brackets")
            if members is not None:
                _close_object(out, members)
            members, start, name, omit = outer.pop()


def _close_object(out: bytearray, members: _Members) -> None:
    # Members of one name keep their order: parsers disagree about which of them counts.
    members.sort(key=itemgetter(0))
    for _, member in members:
        out += member
        out += b","
    out[len(out) - bool(members) :] = b"}"


def _read_string(quoted: bytes) -> tuple[bytes, bytes]:
    """A string's content, and its canonical spelling."""
    if 0x5C not in quoted:
        return quoted[1:-1], quoted
    content: str = json.loads(quoted.decode())
    spelling = f'"{content.translate(_ESCAPES)}"'
    return content.encode(errors="surrogatepass"), spelling.encode(errors="surrogatepass")


# The shortcut.

_decode = msgspec.json.Decoder(float_hook=lambda literal: msgspec.Raw(canonical_number(literal))).decode
_encode = msgspec.json.Encoder(order="deterministic").encode

# Turns every digit into 0, and whatever can stand before a number into a comma.
_NUMBER_SHAPES = bytes.maketrans(b"123456789[:- \t\r\n", b"000000000,,,,,,,")
_LONG_NUMBER = b"," + b"0" * _MAX_PLAIN_DIGITS
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_QUOTED = re.compile(rb'"[^"]*"')


def _shortcut(text: bytes, omit: Omissions, max_depth: int = MAX_DEPTH) -> bytes | None:
    if len(text) > max_depth and _is_deep_or_huge(text, max_depth):
        return None
    if (b"," + text).translate(_NUMBER_SHAPES).find(_LONG_NUMBER) >= 0:
        return None
    try:
        value = _decode(text)
        out = _encode(value)
        # Without these two escapes, the grammar leaves just one way to spell a string.
        if 0x5C in out and (b"\\u" in out or b"\\/" in out):
            return None
        # A repeated name loses a member, and its colon with it. An escaped colon could hide that.
        if out.count(b":") != text.count(b":"):
            return None
        if 0x5C in text and (b"\\u003a" in text or b"\\u003A" in text):
            return None
        if omit:
            _drop(value, omit)
            return _encode(value)
    except msgspec.DecodeError, ValueError, RecursionError:
        return None
    return out


def _copy_run(text: bytes, start: int, out: bytearray, omit: Omissions, max_depth: int) -> int:
    """Takes the shortcut over the next items of a long array, if it can. Returns where to go on."""
    # A guess at an item's end, from how the last one ended. A wrong guess does not parse.
    closer = text[start - 2 : start - 1] if text[start - 2] in b']}"' else b""
    end = text.rfind(closer + b",", start, start + _RUN_BYTES) + len(closer)
    if end <= start:
        return start
    run = _shortcut(b"[%b]" % text[start:end], omit, max_depth)
    if run is None or run == b"[]":
        return start
    out += run[1:-1] + b","
    return end + 1


def _is_deep_or_huge(text: bytes, max_depth: int) -> bool:
    containers = text.count(b"[") + text.count(b"{")
    if len(text) > _MAX_SHORTCUT_OBJECTS and (
        2 * containers + text.count(b",") + text.count(b":") // 2 > _MAX_SHORTCUT_OBJECTS
    ):
        return True
    if containers <= max_depth:
        return False
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE)
    steps = _QUOTED.sub(b"", structure.replace(b'""', b""))
    return max(accumulate(memoryview(steps).cast("b")), default=0) > max_depth


def _drop(value: Any, omit: Omissions) -> None:
    if type(value) is list:
        for item in value:
            _drop(item, omit)
    elif type(value) is dict:
        for encoded, inner in omit.items():
            name = encoded.decode(errors="surrogatepass")
            if inner is None:
                value.pop(name, None)
            elif name in value:
                _drop(value[name], inner)
