"""Origins, as people type them and as requests carry them."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

import httpx

from onceward.core.errors import SetupError

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"[\w.:-]+", re.ASCII)


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int | None

    @classmethod
    def of(cls, scheme: str, host: str, port: int | None) -> Self:
        return cls(scheme, host.lower().rstrip("."), _DEFAULT_PORTS.get(scheme) if port is None else port)

    @classmethod
    def of_url(cls, url: httpx.URL) -> Self:
        return cls.of(url.scheme, url.raw_host.decode("ascii"), url.port)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


def parse_origins(origins: Iterable[str | httpx.URL] | str | httpx.URL) -> frozenset[Origin]:
    entries = [origins] if isinstance(origins, str) or not isinstance(origins, Iterable) else origins
    return frozenset(_parse(entry, position) for position, entry in enumerate(entries, 1))


def _parse(entry: object, position: int) -> Origin:
    def refuse(fault: str) -> SetupError:
        # The entry is named by its place, because its text may hold a password.
        return SetupError(
            f"Entry {position} of origins= {fault}. Give a scheme, a host and at most a port, "
            'as in "https://api.example.com".'
        )

    if not isinstance(entry, str | httpx.URL):
        raise refuse(f"is a {type(entry).__name__}, not a string")
    try:
        url = httpx.URL(str(entry).removeprefix("\ufeff").strip())
    except httpx.InvalidURL, UnicodeError:
        raise refuse("is not a URL") from None
    origin = Origin.of_url(url)
    if url.scheme not in _DEFAULT_PORTS:
        raise refuse("does not start with https:// or http://")
    if url.userinfo:
        raise refuse("holds credentials")
    if not _HOST.fullmatch(origin.host):
        raise refuse("does not name one host (wildcards and lists are not understood)")
    if not 0 < (origin.port or 0) < 2**16:
        raise refuse("has a port outside 1 to 65535")
    if url.raw_path.strip(b"/") or url.fragment:
        raise refuse("has a path, query or fragment, but listing an origin trusts every path on it")
    return origin
