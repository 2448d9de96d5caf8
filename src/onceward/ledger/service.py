"""What the handlers of one worker share, and the two ways in which they use the database."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from onceward import Answer, InvalidRequest, Outcome, RequestTooLarge
from onceward.ledger.answers import with_headers
from onceward.ledger.authentication import Authenticator
from onceward.ledger.database import Sql
from onceward.ledger.metrics import Metrics
from onceward.ledger.request import Request
from onceward.ledger.settings import Settings
from onceward.ledger.tally import Tally
from onceward.ledger.tenants import Tenant
from onceward.ledger.transfers import post_batch
from onceward.ledger.webhook import post_and_announce, relaying
from onceward.web import HTTP_OPERATION, REPLAYED


class Service:
    def __init__(self, settings: Settings, tally: Tally | None = None) -> None:
        self.settings = settings
        self.once = settings.connect()
        self.authenticator = Authenticator(self.once)
        self.metrics = Metrics(self.once, tally)
        post = partial(post_and_announce, self.once) if settings.webhook else post_batch
        self.transfers = self.once.batcher(post, timeout=settings.deadline_s)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """From before the worker's first request until after its last answer."""
        async with (
            self.metrics.running(),
            self.once,
            relaying(self.once, self.settings.webhook, self.settings.webhook_secrets),
        ):
            yield

    async def authenticate(self, request: Request) -> Tenant:
        return await self.authenticator.verify(request.api_key_digest())

    async def read[T](self, tenant: Tenant, work: Callable[[Sql], Awaitable[T]]) -> T:
        return await self.once.atomic(lambda conn: work(Sql.on(conn)), read_only=True, scope=tenant.name)

    async def write(
        self, tenant: Tenant, request: Request, work: Callable[[Sql, bytes], Awaitable[Answer]]
    ) -> Answer:
        """Run `work(sql, body)`, under the request's key if it has one. What it raises is not recorded."""
        key, payload = request.idempotency_key(), None
        try:
            body = await request.body()
            payload = request.fingerprint(body) if key else None
        except (InvalidRequest, RequestTooLarge) as error:
            return answer_of(await self.refuse(tenant, key, payload, error))
        if key is None:
            return await self.once.atomic(lambda conn: work(Sql.on(conn), body), scope=tenant.name)
        return answer_of(await self._keyed(tenant, key, payload, lambda conn: work(Sql.on(conn), body)))

    async def refuse(
        self, tenant: Tenant, key: str | None, payload: object, error: Exception
    ) -> Outcome[Answer]:
        """Raise `error`, unless the key is completed: its record then decides, whatever the request holds."""
        if key is None:
            raise error

        async def work(connection: Any) -> Answer:
            raise error

        return await self._keyed(tenant, key, payload, work)

    async def _keyed(
        self, tenant: Tenant, key: str, payload: object, work: Callable[[Any], Awaitable[Answer]]
    ) -> Outcome[Answer]:
        return await self.once.run(
            work, scope=tenant.name, operation=HTTP_OPERATION, key=key, payload=payload
        )


def answer_of(outcome: Outcome[Answer]) -> Answer:
    return with_headers(outcome.value, REPLAYED) if outcome.replayed else outcome.value
