"""Makes text from the server fit to print: no credentials, no terminal escapes, no great length."""

import re
from collections.abc import Iterable
from urllib.parse import quote

import httpx

_EXCERPT_CHARS = 200
_SCANNED_CHARS = 20_000
_SHORTEST_SECRET_CHARS = 4
_SECRET_NAME = r"(?:secret|token|password|authorization|api[_-]?key|cookie|signature)"
_SECRET_FIELD = re.compile(rf'({_SECRET_NAME}[\w-]{{0,40}}(?:"\s*:\s*"|=))[^"&]*', re.IGNORECASE)
_PUBLIC_HEADERS = {"accept", "content-type", "user-agent"}


def display(url: httpx.URL) -> str:
    return str(url.copy_with(userinfo=b"", query=None, fragment=None))


class Redactor:
    def __init__(self, headers: Iterable[httpx.Headers], urls: Iterable[httpx.URL], body: bytes) -> None:
        secrets: set[str] = set()
        for name, value in (item for group in headers for item in group.multi_items()):
            if name not in _PUBLIC_HEADERS:
                # A server may echo the token without its scheme, or one cookie of several.
                secrets.update([value, value.split(" ")[-1], *re.findall(r"=([^;=]+)", value)])
        for url in urls:
            secrets.update([url.username, url.password, *(value for _, value in url.params.multi_items())])
        fields = _SECRET_FIELD.finditer(body.decode(errors="replace"))
        secrets.update(field[0].removeprefix(field[1]) for field in fields)
        secrets = {secret for secret in secrets if len(secret) >= _SHORTEST_SECRET_CHARS}
        spellings = {form for s in secrets for form in (s, quote(s, safe=""), s.replace("/", "\\/"))}
        self._secrets = sorted(spellings, key=len, reverse=True)

    def excerpt(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        text = " ".join(_SECRET_FIELD.sub(r"\1***", text[:_SCANNED_CHARS]).split())
        shown = "".join(char if char.isprintable() else "?" for char in text[:_EXCERPT_CHARS])
        return shown + ("..." if len(text) > _EXCERPT_CHARS else "")
