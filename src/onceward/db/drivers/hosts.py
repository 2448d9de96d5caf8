"""Finds the primary among the hosts of a PostgreSQL URL.

The drivers always start at the first host. If that one is frozen or unplugged, libpq makes every new
connection wait for it, and asyncpg, which has one timeout for them all, never reaches the second.
"""

import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_URL = re.compile(r"([^/]*//(?:[^/?]*@)?)([^/?]*)(.*)", re.DOTALL)
_TIMEOUT = re.compile(r"(?<=[?&])connect_timeout=(\d+)(?:&|$)")
_ONLY_HOST_TIMEOUT_S = 4
_EACH_HOST_TIMEOUT_S = 2


class Hosts:
    def __init__(self, url: str) -> None:
        # asyncpg would take libpq's connect_timeout for a setting of the server's.
        given = _TIMEOUT.search(url)
        parts = _URL.fullmatch(url := _TIMEOUT.sub("", url).rstrip("?&") if given else url)
        self.urls = [f"{parts[1]}{host}{parts[3]}" for host in parts[2].split(",")] if parts else [url]
        usual_s = _ONLY_HOST_TIMEOUT_S if len(self.urls) == 1 else _EACH_HOST_TIMEOUT_S
        self.timeout_s = (given and int(given[1])) or usual_s

    async def connect(self, to_one: Callable[[str], Awaitable[T]], *errors: type[Exception]) -> T:
        """Tries each host's URL in turn. One that fails with any of `errors` is tried last from then on."""
        untried = self.urls.copy()
        while True:
            url = untried.pop(0)
            try:
                return await to_one(url)
            except errors:
                self.urls = sorted(self.urls, key=url.__eq__)
                if not untried:
                    raise
