"""Protected work on a test's own connection, whose transaction is rolled back afterwards."""

from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncEngine

from onceward.core.errors import SetupError
from onceward.core.ports import Link, Mode
from onceward.core.settings import Settings
from onceward.core.transaction import Transaction
from onceward.db.drivers.sqlalchemy.driver import EngineDriver
from onceward.db.drivers.sqlalchemy.lease import Lease
from onceward.db.drivers.sqlalchemy.links import Checkout, CursorLink
from onceward.db.drivers.sqlalchemy.transaction import EngineLink

_SAVEPOINT = "SAVEPOINT onceward_test"


class _Kept(Checkout):
    """The test returns it to the pool."""

    async def release(self) -> None:
        pass

    async def discard(self, *, broken: bool) -> None:
        pass


class _SavepointLink(CursorLink):
    async def begin(self, mode: Mode) -> None:
        checkout = self._checkout
        if checkout.dialect.name == "sqlite" and not checkout.raw.in_transaction:
            await self.execute("BEGIN")
        await self.execute(_SAVEPOINT)
        self._begun = True

    async def commit(self) -> None:
        await self.execute(f"RELEASE {_SAVEPOINT}")
        self._begun = False

    async def rollback(self) -> None:
        if self._begun:
            await self.execute(f"ROLLBACK TO {_SAVEPOINT}")
            await self.commit()

    discard = rollback


class _BorrowedLink(EngineLink):
    """While it lasts, the test's connection is a lease like any other."""

    def __init__(self, engine: Engine | AsyncEngine, connection: Connection) -> None:
        checkout = _Kept(connection.engine.pool, connection.connection)
        super().__init__(engine, checkout, _SavepointLink(checkout), None)
        self._connection: Any = connection
        self._lease: Lease | None = None

    def start(self, transaction: Transaction) -> None:
        super().start(transaction)
        self._lease = self._connection._dbapi_connection = self.lease()
        self._lease.borrowed = True

    async def conclude(self, *, refused: bool = False) -> None:
        # Without savepoints, a session's commit only flushes.
        if self._lease and not self._connection.in_nested_transaction():
            self._lease.sharing.keep(self._lease.party)
        await super().conclude(refused=refused)

    async def release(self) -> None:
        await self._hand_back()
        await super().release()

    async def discard(self) -> None:
        await super().discard()
        await self._hand_back()

    async def _hand_back(self) -> None:
        lease, self._lease = self._lease, None
        if lease:
            self._connection._dbapi_connection = self.checkout.pooled
            for name, _ in lease.party.marks:  # the test's session will end these itself
                await self._inner.execute(f"SAVEPOINT {name}")


class BorrowingDriver(EngineDriver):
    def __init__(self, engine: Engine | AsyncEngine, connection: Connection, settings: Settings) -> None:
        super().__init__(engine, settings)
        self.writers, self.readers = 1, None
        self._connection = connection

    async def connect(self, *, read_only: bool = False) -> Link:
        if self._connection.closed:
            raise SetupError("The test's connection was closed inside use_connection().")
        return _BorrowedLink(self.engine, self._connection)
