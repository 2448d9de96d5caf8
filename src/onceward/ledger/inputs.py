"""Turns a JSON body, a form or a query into one of the models, or says what is wrong with it."""

import json
import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from onceward import InvalidRequest
from onceward.ledger.models import CURRENCY_CODE, WITHOUT_NUL, Input

_JSON = "application/json"
_FORM = "application/x-www-form-urlencoded"
# `curl -d` calls everything a form, and `fetch` calls a string text.
_UNTELLING_TYPES = (_FORM, "text/plain", "")
_WHOLE_NUMBER = re.compile(r" *-?[0-9]{1,30} *")
_MAX_FIELDS = 32
_MAX_DETAIL_CHARACTERS = 200
_IN_WORDS = {
    f"`str` matching regex {WITHOUT_NUL!r}": "text without a NUL character",
    f"`str` matching regex {CURRENCY_CODE!r}": "a code of 3 to 12 letters and digits, such as EUR,",
    "Expected `int`, got": "Expected a whole number, written like 100, but got",
}


def as_read(content_type: str, body: bytes) -> tuple[str, bytes]:
    """The type that a body is taken for, and the body without what editors and shells put around it."""
    media_type = content_type.partition(";")[0].strip().lower()
    body = body.removeprefix(BOM_UTF8).strip()
    if media_type in _UNTELLING_TYPES:
        media_type = _JSON if body.startswith((b"{", b"[")) else _FORM
    return media_type, body


class Reader[Model: Input]:
    def __init__(self, model: type[Model]) -> None:
        self._model = model
        self._decode = msgspec.json.Decoder(model).decode
        info = msgspec.inspect.type_info(model)
        assert isinstance(info, msgspec.inspect.StructType)
        self._numbers = {
            field.encode_name
            for field in info.fields
            if isinstance(getattr(field.type, "type", field.type), msgspec.inspect.IntType)
        }

    def body(self, content_type: str, body: bytes) -> Model:
        media_type, body = as_read(content_type, body)
        if not body:
            raise InvalidRequest("The body is empty. Send a JSON object or a form.")
        if body.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            raise InvalidRequest("The body is UTF-16. Send UTF-8.")
        if media_type == _JSON or media_type.endswith("+json"):
            return self._json(body)
        if media_type != _FORM:
            raise InvalidRequest(f"Content-Type must be {_JSON} or {_FORM}.")
        return self._fields(body, "form")

    def query(self, query: bytes) -> Model:
        """A parameter left blank, as in `?account=&limit=`, counts as absent."""
        return self._fields(query, "query", keep_blanks=False)

    def _json(self, body: bytes) -> Model:
        try:
            value = self._decode(body)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise _invalid("body", error) from None
        given = msgspec.structs.astuple(value)
        # Each member has a colon, so without a spare one no member is repeated.
        if body.count(b":") > len(given) - given.count(None):
            json.loads(body, object_pairs_hook=_once_each)
        return value

    def _fields(self, text: bytes, what: str, *, keep_blanks: bool = True) -> Model:
        try:
            pairs = parse_qsl(text.decode(), keep_blanks, errors="strict", max_num_fields=_MAX_FIELDS)
            fields = _once_each(pairs)
            for name in self._numbers & fields.keys():
                if _WHOLE_NUMBER.fullmatch(fields[name]):
                    fields[name] = int(fields[name])
            return msgspec.convert(fields, self._model)
        except (msgspec.ValidationError, ValueError) as error:
            raise _invalid(what, error) from None


def _once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise InvalidRequest(f"The field {name[:64]!r} is given twice. Send it once.")
        fields[name] = value
    return fields


def _invalid(what: str, error: Exception) -> InvalidRequest:
    cause = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)
    for technical, plain in _IN_WORDS.items():
        cause = cause.replace(technical, plain)
    return InvalidRequest(f"The {what} is not valid: {cause[:_MAX_DETAIL_CHARACTERS]}.")
