"""The asyncpg link, on a connection from an engine's pool."""

from types import SimpleNamespace

from onceward.db.drivers.asyncpg import AsyncpgLink
from onceward.db.drivers.sqlalchemy.links import Checkout


class EngineAsyncpgLink(AsyncpgLink):
    def __init__(self, checkout: Checkout) -> None:
        super().__init__(None, SimpleNamespace(_con=checkout.raw))
        self._checkout, self._own_level = checkout, checkout.dbapi.isolation_level
        checkout.dbapi.isolation_level = "autocommit"  # or SQLAlchemy would begin a transaction of its own

    async def release(self) -> None:
        self._checkout.raw._top_xact = None
        self._checkout.dbapi.isolation_level = self._own_level
        await self._checkout.release()

    async def discard(self) -> None:
        self._raw.terminate()
