"""What a late exchange keeps between requests, and what stands in until it knows its caller."""

import math

from onceward.core.gate import Gate
from onceward.core.http import Route
from onceward.core.protocol import Turn
from onceward.core.runner import SYNC, Runner
from onceward.core.store import Store
from onceward.core.transaction import Transaction
from onceward.web.callers import Callers


class HandlerSkipped(Exception):
    """Onceward answers this request, or starts it again, without the handler. Let it pass."""


class Guarded:
    """A protected route on one database, and what has been learned of its authentication."""

    def __init__(self, store: Store, runner: Runner, route: Route, lobby: Gate, callers: Callers) -> None:
        self.store, self.runner, self.route, self.lobby = store, runner, route, lobby
        self.callers = callers
        self.external = route.effects != "database"
        self.authentication_queries: bool | None = None
        self.queues_early_from_s = math.inf if runner is SYNC else 0.0


def lobby_for(store: Store) -> Gate:
    """A lease is claimed on a second connection, so those that hold a first must leave one free."""
    settings = store.settings
    return Gate(max(store.driver.writers - 1, 1), settings.max_queue, settings.queue_timeout_s)


class NotBegun(Transaction):
    """Stands where the transaction will be, with no link, so that nothing can write outside it meanwhile."""

    wanted: bool = False

    def require_open(self) -> None:
        self.wanted = True
        raise HandlerSkipped


class LateTurn(Turn):
    """What authentication committed, such as a time of last use, is kept without pinning a refusal."""

    refused: bool = False
    _earlier_hooks: int | None = None  # None if authentication kept nothing

    def identified(self) -> None:
        transaction = self.transaction
        self._earlier_hooks = len(transaction.hooks) if transaction.kept else None
        transaction.kept = False

    async def abandon(self, error: Exception | None) -> bool:
        refused, hooks, self.refused, self._earlier_hooks = self.refused, self._earlier_hooks, False, None
        if error or not refused or hooks is None or self.transaction.fault:
            return await super().abandon(error)
        del self.transaction.hooks[hooks:]
        return not await self._attempts.commit(()) or await self._completed_elsewhere()
