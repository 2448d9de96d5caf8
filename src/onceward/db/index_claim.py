"""The claim for engines that speak PostgreSQL's protocol but have no advisory locks, or none across nodes.

A key is held by inserting its row and deleting it at once. Until the transaction ends, the unique index
makes every other insert of that key wait, and a very short timeout turns the wait into "busy".
No row is left that a commit could publish, so a claim never outlives its transaction.
An engine that does not make the second insert wait still lets only one of the two records commit.
"""

import re
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from onceward.core.ports import Fault, Link, Mode
from onceward.core.records import BUSY, Claim, Identity, Record
from onceward.core.store import causes
from onceward.db.postgres import Postgres, sqlstate
from onceward.db.statements import record_params, repeated

# Where lock_timeout does not reach a row's node, statement_timeout stands behind it.
_HURRIED = {"lock": "25", "statement": "1500", "scan": "off"}
_PURGING = {"lock": "100", "statement": "3000", "scan": "off"}
_SEARCH_S = 2.0  # for the busy keys of a batch; those not reached by then count as busy too
_SAVEPOINT = "SAVEPOINT onceward_index_claim"

_TIMED_OUT = "57014"
_ALREADY_EXISTS = ("42P07", "42701", "42710", "42723")  # another migrator was first

_FUNCTION = re.compile(r"^CREATE (OR REPLACE )?FUNCTION ", re.MULTILINE)
_RESPELLINGS = [
    # CockroachDB has no such collation. Nothing here needs any particular order of keys.
    (re.compile(r' COLLATE "C"'), ""),
    # Schema changes may commit at once, so they must be safe to repeat.
    (re.compile(r"^(CREATE (?:TABLE|SEQUENCE|(?:UNIQUE )?INDEX)) (?!IF NOT)", re.M), r"\1 IF NOT EXISTS "),
    # YugabyteDB would hash the first column, and could then not scan a range of times.
    (re.compile(r"^(CREATE INDEX [\w ]+\(\w+_ms)(?=[,)])", re.M), r"\1 ASC"),
]


class Engine(NamedTuple):
    """What a server can do beyond the least that the claim needs."""

    locks_tables: bool = False  # as PostgreSQL does, and shows the locks in pg_locks
    skips_locked_rows: bool = False  # Citus locks rows only in a query that names one shard


class IndexClaim(Postgres):
    folders: ClassVar[tuple[str, ...]] = ("common", "postgres", "index")

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine

    def classify(self, error: BaseException) -> Fault | None:
        code = sqlstate(error)
        if code in _ALREADY_EXISTS:
            return Fault.DUPLICATE
        # These engines may report a silent node as an internal error or a timeout, even during COMMIT.
        return Fault.LOST if code.startswith("XX") or code == _TIMED_OUT else super().classify(error)

    async def claim(self, link: Link, mode: Mode | None, claims: Sequence[Claim]) -> list[Record | None]:
        if mode is not None:
            await self._start(link, mode)
        if not claims:
            return []
        ((lock, statement, scan, has_standby, *_),) = await link.fetch(self._sql["swap_settings"], _HURRIED)
        found = await self._hold_all(link, [claim.identity for claim in claims])
        await link.fetch(self._sql["swap_settings"], {"lock": lock, "statement": statement, "scan": scan})
        found = {key: record and replace(record, unconfirmed=has_standby) for key, record in found.items()}
        return [found.get(claim.identity, BUSY) for claim in claims]

    async def _start(self, link: Link, mode: Mode) -> None:
        """PostgreSQL finds conflicts by index page, so work that keeps meeting them needs to run alone."""
        mode = mode._replace(savepoint=False)
        link.has_base_savepoint = link.restartable = False  # a try of the other claim may have set them
        await link.begin(mode)
        if mode.alone and self._engine.locks_tables and not await self._keep_others_out(link):
            await link.rollback()
            await link.begin(mode)
        timeouts = {name: str(getattr(mode, name)) for name in ("claim_timeout_ms", "lock_timeout_ms")}
        ((*_, isolation),) = await link.fetch(self._sql["start"], timeouts)
        if self._engine.locks_tables and isolation != "read committed":
            await link.execute(self._sql["run_beside_others"])

    async def _keep_others_out(self, link: Link) -> bool:
        try:
            await link.execute(self._sql["run_alone_timeout"])
            await link.execute(self._sql["run_alone"])
        except Exception as error:
            if not self._blocked(error):
                raise
            return False
        return True

    async def _hold_all(self, link: Link, keys: list[Identity]) -> dict[Identity, Record | None]:
        """Halves each group that meets a lock. The keys that are missing from the answer are busy."""
        found: dict[Identity, Record | None] = {}
        groups, deadline_s = [keys], time.monotonic() + _SEARCH_S
        while groups and time.monotonic() < deadline_s:
            group = groups.pop()
            settled = await self._unless_blocked(link, self._hold, group)
            if settled is not None:
                found |= settled
            elif len(group) > 1:
                groups += group[len(group) // 2 :], group[: len(group) // 2]
        return found

    async def _unless_blocked[T](
        self, link: Link, step: Callable[[Link, list[Identity]], Awaitable[T]], keys: list[Identity]
    ) -> T | None:
        await link.execute(_SAVEPOINT)
        try:
            value: T | None = await step(link, keys)
        except Exception as error:
            if not self._blocked(error):
                raise
            await link.execute(f"ROLLBACK TO {_SAVEPOINT}")
            value = None
        await link.execute(f"RELEASE {_SAVEPOINT}")
        return value

    def _blocked(self, error: BaseException) -> bool:
        return any(
            sqlstate(each) == _TIMED_OUT or self.classify(each) is Fault.CONTENDED for each in causes(error)
        )

    async def _hold(self, link: Link, keys: list[Identity]) -> dict[Identity, Record | None]:
        found, expired = await self._look_up(link, keys)
        if expired:
            await self._delete_expired(link, expired)
        if absent := [key for key in keys if key not in found]:
            sql = self._sql
            rows, params = repeated(sql["insert_row"], ", ", _named(absent))
            inserted = await link.fetch(f"{sql['insert']} {rows} {sql['insert_end']}", params)
            if held := [(scope, operation, key) for scope, operation, key in inserted]:
                await link.execute(*self._where("delete", held))
                found |= dict.fromkeys(held)
        if just_completed := [key for key in absent if key not in found]:
            found |= (await self._look_up(link, just_completed))[0]
        return found

    async def _look_up(
        self, link: Link, keys: list[Identity]
    ) -> tuple[dict[Identity, Record | None], list[Identity]]:
        live: dict[Identity, Record | None] = {}
        expired = []
        for row in await link.fetch(*self._where("look_up", keys)):
            scope, operation, key, state, fingerprint, result, *times, is_expired = row
            if is_expired:
                expired.append((scope, operation, key))
            else:
                record = Record(state, bytes(fingerprint), result and bytes(result), *times)
                live[scope, operation, key] = record
        return live, expired

    async def _delete_expired(self, link: Link, keys: list[Identity]) -> int:
        return await link.execute(*self._where("delete_if_expired", keys))

    def _where(self, name: str, keys: list[Identity]) -> tuple[str, dict[str, Any]]:
        wanted, params = repeated(self._sql["identity"], " OR ", _named(keys))
        return f"{self._sql[name]} ({wanted})", params

    async def record(self, link: Link, results: Sequence[tuple[Claim, bytes]]) -> bool:
        sql = self._sql
        if not await link.fetch(sql["still_claiming"], {}):
            return False
        if results:
            rows, params = repeated(sql["record_row"], ", ", (record_params(*each) for each in results))
            await link.execute(f"{sql['record']} {rows}", params)
        return True

    async def purge(self, link: Link, most: int) -> int:
        sql = self._sql
        await link.fetch(sql["start"], {"claim_timeout_ms": "5000", "lock_timeout_ms": "0"})
        await link.fetch(sql["swap_settings"], _PURGING)
        lock = f" {self.macros['skip_locked']}" if self._engine.skips_locked_rows else ""
        rows = await link.fetch(sql["expired"] + lock, {"most": most})
        keys = [(scope, operation, key) for scope, operation, key in rows]
        return (await self._unless_blocked(link, self._delete_expired, keys) or 0) if keys else 0

    async def prepare_migration(self, link: Link) -> bool:
        """Takes no lock. A migrator that loses a race fails on a duplicate, and starts again."""
        return bool((await link.fetch(self.queries("migrations")["exists"], {}))[0][0])

    def respell(self, migration: str) -> str | None:
        if _FUNCTION.search(migration):
            return None
        for pattern, replacement in _RESPELLINGS:
            migration = pattern.sub(replacement, migration)
        return migration

    async def wrote(self, link: Link) -> bool:
        return not self._engine.locks_tables or await super().wrote(link)


def _named(keys: Iterable[Identity]) -> Iterable[dict[str, str]]:
    return ({"scope": scope, "operation": operation, "key": key} for scope, operation, key in keys)
