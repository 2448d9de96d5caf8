"""The syntax of keys, and of the names that a record belongs to."""

import re
from collections.abc import Sequence
from uuid import UUID

from onceward.core.errors import InvalidKey, SetupError

KEY_HEADER = "Idempotency-Key"
MAX_KEY_CHARACTERS = 255
# With the key's, these limits keep a record's primary key within every database's index size.
_MAX_NAME_CHARACTERS = {"scope": 255, "operation": 128}

# RFC 9651 section 3.3.3: printable ASCII, in which only the quote and the backslash are escaped.
_QUOTED = re.compile(r'"((?:[ !#-\[\]-~]|\\["\\])*+)"')
_USUAL = re.compile(rf"[!#-~]{{1,{MAX_KEY_CHARACTERS}}}")  # bare, and with nothing to strip or refuse
_ESCAPE = re.compile(r"\\(.)")
_LIST_MEMBER = re.compile(r',((?:[ \t]*+"(?:[^"\\]|\\.)*+")?+[^,]*+)')


def unquote(value: str) -> str | None:
    """The text of a header value that is a Structured Field string or bare. None if it is neither."""
    value = value.strip(" \t")
    if not value.startswith('"'):
        return value if value.isascii() and value.isprintable() else None
    quoted = _QUOTED.fullmatch(value)
    return _ESCAPE.sub(r"\1", quoted[1]) if quoted else None


def quote(key: str) -> str:
    """The Structured Field string that `unquote` turns back into `key`."""
    return '"' + key.replace("\\", "\\\\").replace('"', '\\"') + '"'


def split_joined(value: str | None) -> list[str]:
    """The headers behind a value from a WSGI server, which joins repeated ones with commas."""
    if value is None:
        return []
    return _LIST_MEMBER.findall("," + value) if "," in value else [value]


def parse_key(values: Sequence[str]) -> str | None:
    """The key that a request's `Idempotency-Key` headers give, or None if it has no such header."""
    if len(values) == 1 and _USUAL.fullmatch(values[0]):
        return values[0]
    if not values:
        return None
    key = unquote(values[0])
    if key is None:
        raise InvalidKey(
            "Idempotency-Key is malformed. Send printable ASCII, either bare or as one quoted string "
            'in which only \\" and \\\\ are escaped.'
        )
    if len(values) > 1 and any(unquote(other) != key for other in values):
        raise InvalidKey(
            "Idempotency-Key was given twice with different values. Send it once, quoted if it has a comma."
        )
    return check_key(key)


def check_key(key: object) -> str:
    """A key as it is stored. Ids of messages and jobs may be any printable text, an integer or a UUID."""
    text = key if type(key) is str else _as_text(key)
    if text is None:
        raise InvalidKey(f"A key is a string, an integer or a UUID, not {type(key).__name__}.")
    if not text:
        raise InvalidKey("The idempotency key is empty. Send a unique value, such as a UUID.")
    if len(text) > MAX_KEY_CHARACTERS:
        raise InvalidKey(
            f"The idempotency key has {len(text)} characters. Send at most {MAX_KEY_CHARACTERS}."
        )
    if not text.isprintable():
        raise InvalidKey("The idempotency key holds a control character. Send printable text.")
    return text


def check_name(what: str, name: object) -> str:
    """A scope or an operation as it is stored."""
    text, most = name if type(name) is str else _as_text(name), _MAX_NAME_CHARACTERS[what]
    if not text or text.isspace() or len(text) > most or not text.isprintable():
        got = "None" if name is None else f"an unfit {type(name).__name__}"
        raise SetupError(
            f"The {what} must be 1 to {most} printable characters, an integer or a UUID; got {got}."
        )
    return text


def _as_text(value: object) -> str | None:
    # Other objects are refused: their str() may be an address, or the same for every caller.
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int) and not isinstance(value, bool) and value.bit_length() < 1024:
        return int.__repr__(value)  # an enum's name may change; its value may not
    return str(value) if isinstance(value, UUID) else None
