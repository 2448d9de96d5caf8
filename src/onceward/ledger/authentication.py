"""Finds the tenant of an API key, by a look-up that began after the request arrived."""

import asyncio
from collections import deque

from onceward import AsyncOnceward, Unavailable
from onceward.ledger import tenants
from onceward.ledger.database import Sql
from onceward.ledger.problems import Unauthorized
from onceward.ledger.tenants import Tenant

_MAX_REMEMBERED = 10_000
_MAX_ROUND_DIGESTS = 1000
_MAX_ROUNDS = 8
_LOOK_UP_TIMEOUT_S = 6


class _Round:
    def __init__(self) -> None:
        self.digests: set[str] = set()
        self.done = asyncio.Event()
        self.owners: dict[str, Tenant] = {}
        self.error: Exception | None = None


class Authenticator:
    """One look-up runs at a time, and the requests that arrive meanwhile share the next."""

    def __init__(self, once: AsyncOnceward) -> None:
        self._once = once
        self._remembered: dict[str, Tenant] = {}
        self._rounds: deque[_Round] = deque()
        self._task: asyncio.Task[None] | None = None

    def presume(self, digest: str) -> Tenant | None:
        """Whose key this was when last seen. It may have been revoked since, so this authorises nothing."""
        return self._remembered.get(digest)

    async def verify(self, digest: str) -> Tenant:
        tenant = await self.look_up(digest)
        if tenant is None:
            self._remembered.pop(digest, None)
            raise Unauthorized
        if len(self._remembered) >= _MAX_REMEMBERED:
            self._remembered.clear()
        self._remembered[digest] = tenant
        return tenant

    async def look_up(self, digest: str) -> Tenant | None:
        if not self._rounds or len(self._rounds[-1].digests) >= _MAX_ROUND_DIGESTS:
            if len(self._rounds) >= _MAX_ROUNDS:
                raise Unavailable("Too many requests are waiting for the database. Retry under the same key.")
            self._rounds.append(_Round())
        round = self._rounds[-1]
        round.digests.add(digest)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run_rounds())
        await round.done.wait()
        if round.error:
            raise round.error
        return round.owners.get(digest)

    async def _run_rounds(self) -> None:
        while self._rounds:
            await self._run(self._rounds.popleft())

    async def _run(self, round: _Round) -> None:
        try:
            async with asyncio.timeout(_LOOK_UP_TIMEOUT_S):
                round.owners = await self._once.atomic(
                    lambda connection: tenants.owners(Sql.on(connection), list(round.digests)), read_only=True
                )
        except TimeoutError:
            round.error = Unavailable(
                "The database took too long. Nothing changed; retry under the same key."
            )
        except Exception as error:
            round.error = error
        round.done.set()
