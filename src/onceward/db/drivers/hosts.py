"""Finds the primary among the hosts of a PostgreSQL URL.

The drivers always start at the first host. If that one is frozen or unplugged, libpq makes every new
connection wait for it, and asyncpg, which has one timeout for them all, never reaches the second.
"""

import re
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

lazy import asyncpg

_URL = re.compile(r"([^/]*//(?:[^/?]*@)?)([^/?]*)(.*)", re.DOTALL)
_TIMEOUT = re.compile(r"(?<=[?&])connect_timeout=(\d+)(?:&|$)")
_ONLY_HOST_TIMEOUT_S = 4
_EACH_HOST_TIMEOUT_S = 2


class Rotation[H]:
    def __init__(self, hosts: Iterable[H]) -> None:
        self.hosts = list(hosts)

    async def connect[T](self, to_one: Callable[[H], Awaitable[T]], *errors: type[Exception]) -> T:
        """Tries each host in turn. One that fails with any of `errors` is tried last from then on."""
        untried = self.hosts.copy()
        # Cancellation counts, because the caller's deadline may be shorter than the host's.
        failures: tuple[type[BaseException], ...] = (*errors, CancelledError)
        while True:
            host = untried.pop(0)
            try:
                return await to_one(host)
            except failures as error:
                self.hosts = sorted(self.hosts, key=lambda each: each == host)
                if not untried or isinstance(error, CancelledError):
                    raise


class Hosts(Rotation[str]):
    """A URL for each host of `url`."""

    def __init__(self, url: str) -> None:
        # asyncpg would take libpq's connect_timeout for a setting of the server's.
        given = _TIMEOUT.search(url)
        super().__init__(_split(_TIMEOUT.sub("", url).rstrip("?&") if given else url))
        usual_s = _ONLY_HOST_TIMEOUT_S if len(self.hosts) == 1 else _EACH_HOST_TIMEOUT_S
        self.timeout_s = (given and int(given[1])) or usual_s


def _split(url: str) -> list[str]:
    parts = _URL.fullmatch(url)
    return [f"{parts[1]}{host}{parts[3]}" for host in parts[2].split(",")] if parts else [url]


class AsyncpgConnector:
    """Stands in for `asyncpg.connect` in the application's own pool or engine."""

    def __init__(self) -> None:
        self._given: list[dict[str, Any]] = []
        self._rotation = Rotation(self._given)

    async def __call__(self, dsn: str | None = None, **options: Any) -> Any:
        given = _each_host(dsn, options.get("host"), options.get("port"))
        if len(given) < 2:
            return await asyncpg.connect(dsn, **options)
        if given != self._given:
            self._given, self._rotation = given, Rotation(given)
        return await self._rotation.connect(
            lambda host: asyncpg.connect(**{"timeout": _EACH_HOST_TIMEOUT_S, **options, **host}),
            *(OSError, asyncpg.PostgresError, asyncpg.exceptions.InternalClientError),
        )


def _each_host(dsn: str | None, host: Any, port: Any) -> list[dict[str, Any]]:
    if isinstance(host, list | tuple):
        ports = port if isinstance(port, list | tuple) else [port] * len(host)
        if len(ports) == len(host):
            return [
                {"dsn": dsn, "host": name, "port": number} for name, number in zip(host, ports, strict=True)
            ]
    return [{"dsn": url} for url in _split(dsn)] if dsn and not (host or port) else []
