"""Chooses between the two claims for a server that speaks PostgreSQL's protocol.

Migrating asks the server what it is, and gives a distributed engine no claim function. So a claim need
not ask, which would cost PostgreSQL a round trip: it tries the function, and turns to the index without it.
"""

from collections.abc import Sequence

from onceward.core.ports import Fault, Link, Mode
from onceward.core.records import Claim, Record
from onceward.core.runner import Operation
from onceward.core.store import causes
from onceward.db.index_claim import Engine, IndexClaim
from onceward.db.postgres import Postgres

_NOT_POSTGRES = ("CockroachDB", "-YB-")  # in version()


class AnyPostgres(Postgres):
    def __init__(self, *, by_index: bool) -> None:
        super().__init__()
        self._chosen = IndexClaim(Engine()) if by_index else Postgres()
        self._described = False

    async def _describe(self, link: Link) -> None:
        if self._described:
            return
        ((version, citus, migrated, has_function),) = await link.fetch(self.queries("engine")["describe"], {})
        foreign = any(mark in version for mark in _NOT_POSTGRES)
        if isinstance(self._chosen, IndexClaim) or foreign or citus or (migrated and not has_function):
            self._chosen = IndexClaim(Engine(locks_tables=not foreign, skips_locked_rows=not citus))
        self._described, self.sees_writes = migrated, not foreign
        if migrated:  # the choice is final, so requests need not pass through here
            vars(self).update(claim=self._chosen.claim, record=self._chosen.record)

    def claim(self, link: Link, mode: Mode | None, claims: Sequence[Claim]) -> Operation[list[Record | None]]:
        if mode is None:
            return self._chosen.claim(link, mode, claims)
        return self._claim_and_describe(link, mode, claims)

    async def _claim_and_describe(
        self, link: Link, mode: Mode, claims: Sequence[Claim]
    ) -> list[Record | None]:
        tried = self._chosen
        if not isinstance(tried, IndexClaim):
            try:
                return await tried.claim(link, mode, claims)
            except Exception as error:
                if Fault.NO_SCHEMA not in map(self.classify, causes(error)):
                    raise
            await link.rollback()
        await link.begin(mode._replace(savepoint=False))
        await self._describe(link)
        await link.rollback()
        return await self._chosen.claim(link, mode, claims)

    async def purge(self, link: Link, most: int) -> int:
        await self._describe(link)
        return await self._chosen.purge(link, most)

    async def prepare_migration(self, link: Link) -> bool:
        await self._describe(link)
        exists = await self._chosen.prepare_migration(link)
        await self._describe(link)  # the migrator that this one waited for may have chosen otherwise
        return exists

    def classify(self, error: BaseException) -> Fault | None:
        return self._chosen.classify(error)

    def respell(self, migration: str) -> str | None:
        return self._chosen.respell(migration)

    def record(self, link: Link, results: Sequence[tuple[Claim, bytes]]) -> Operation[bool]:
        return self._chosen.record(link, results)

    async def confirm(self, link: Link) -> None:
        await self._chosen.confirm(link)

    async def wrote(self, link: Link) -> bool:
        return await self._chosen.wrote(link)
