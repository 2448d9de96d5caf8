"""The user's request body, and the variants of it that the trials send."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import parse_qsl, urlencode

import msgspec

UNIQUE = b"{{unique}}"

Path = tuple[str | int, ...]

_QUANTITIES = {"amount", "quantity", "qty", "cents", "price", "total", "sum", "units", "points", "credits"}
_VAGUE_QUANTITIES = {"value", "count", "n"}
_REFERENCES = {"reference", "ref", "external", "nonce", "uuid", "invoice"}
_DECIMAL = re.compile(r"\d{1,30}(\.\d{1,30})?", re.ASCII)
_FORM = re.compile(rb"[^=&\s{<]+=[^&]*(&[^=&\s]+=[^&]*)*")
_encode_json = msgspec.json.Encoder(decimal_format="number").encode


def load_json(content: bytes) -> Any:
    """Parses without rounding any number. Raises ValueError for what is not JSON."""
    try:
        return json.loads(content, parse_float=Decimal)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def leaves(document: Any) -> Iterator[tuple[Path, Any]]:
    stack: list[tuple[Path, Any]] = [((), document)]
    while stack:
        path, node = stack.pop()
        if isinstance(node, dict | list):
            children = node.items() if isinstance(node, dict) else enumerate(node)
            stack.extend(reversed([((*path, name), child) for name, child in children]))
        else:
            yield path, node


def words(name: str | int) -> list[str]:
    """Splits snake, kebab and camel case alike."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name))]


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def is_json(content: bytes) -> bool:
    try:
        load_json(content)
    except ValueError:
        return False
    return True


def guess_content_type(content: bytes) -> str | None:
    if is_json(content):
        return "application/json"
    return "application/x-www-form-urlencoded" if _FORM.fullmatch(content) else None


def reordered(content: bytes) -> bytes | None:
    """The same JSON or form with its members in the opposite order, if that makes a difference."""
    if is_json(content):
        document = load_json(content)
        flipped = json.loads(content, parse_float=Decimal, object_pairs_hook=lambda pairs: dict(pairs[::-1]))
        return _encode_json(flipped) if _encode_json(flipped) != _encode_json(document) else None
    if not _FORM.fullmatch(content):
        return None
    # Fields of one name, `a[0]` and `a[1]` included, form a list, whose order has meaning.
    groups: dict[bytes, list[bytes]] = {}
    for pair in content.split(b"&"):
        groups.setdefault(re.split(rb"(?i)=|\[|%5B", pair)[0], []).append(pair)
    return b"&".join(b"&".join(group) for group in reversed(groups.values())) if len(groups) > 1 else None


def with_other_amount(content: bytes) -> bytes | None:
    """Raises one amount in its last digit. No other field is safe: it might name whom to pay."""
    if is_json(content):
        document = load_json(content)
        if (path := _amount_path(list(leaves(document)))) is None:
            return None
        parent = document
        for name in path[:-1]:
            parent = parent[name]
        parent[path[-1]] = _raised(parent[path[-1]])
        return _encode_json(document)
    pairs = _form_pairs(content)
    if (path := _amount_path([((index, name), value) for index, (name, value) in enumerate(pairs)])) is None:
        return None
    index = int(path[0])
    pairs[index] = (pairs[index][0], _raised(pairs[index][1]))
    return urlencode(pairs, safe="{}", encoding="latin-1").encode()


def reference_field(content: bytes) -> str | None:
    """The name of a field that the API may well allow only once."""
    document = load_json(content) if is_json(content) else dict(_form_pairs(content))
    for path, _ in leaves(document):
        name = words(path[-1]) if path else []
        if _REFERENCES.intersection(name) or path == ("id",) or name in (["order", "id"], ["request", "id"]):
            return dotted(path)
    return None


def _form_pairs(content: bytes) -> list[tuple[str, str]]:
    if not _FORM.fullmatch(content):
        return []
    return parse_qsl(content.decode("latin-1"), keep_blank_values=True, encoding="latin-1")


def _amount_path(fields: list[tuple[Path, Any]]) -> Path | None:
    numbers = [(path, words(path[-1])) for path, value in fields if path and _DECIMAL.fullmatch(str(value))]
    for path, name in numbers:
        if _QUANTITIES.intersection(name) and "id" not in name:
            return path
    return next((path for path, name in numbers if name and set(name) <= _VAGUE_QUANTITIES), None)


def _raised(number: Any) -> Any:
    whole, point, fraction = str(number).partition(".")
    digits = str(int(whole + fraction) + 1).zfill(len(fraction) + 1)
    split = len(digits) - len(fraction)
    return type(number)(digits[:split] + point + digits[split:])
