"""What the pool hands out inside protected work: a stand-in for a connection of the session's own."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, ClassVar, Self

from msgspec import field
from msgspec.structs import force_setattr

from onceward.core.errors import SetupError
from onceward.core.ports import Fault
from onceward.core.transaction import Phase, ended_early
from onceward.core.transient import Transient
from onceward.db.drivers.sqlalchemy.journal import Party
from onceward.db.drivers.sqlalchemy.links import Checkout
from onceward.db.drivers.sqlalchemy.sharing import Over, Sharing
from onceward.db.drivers.sqlalchemy.statements import (
    Kind,
    kind_of,
    savepoint_name,
)
from onceward.db.mysql import commits_implicitly

_CURSOR_WRITES = {"callproc", "copy", "copy_expert", "copy_from"}
_UNOPENED = SimpleNamespace(description=None, rowcount=-1, close=tuple)


class Lease(Transient, dict=True, weakref=True):
    """Takes the place of both the pool's proxy and the DBAPI connection."""

    is_detached: ClassVar[bool] = False

    sharing: Sharing
    checkout: Checkout
    party: Party = field(default_factory=Party)
    is_valid: bool = True
    autocommit: bool = False  # named as the drivers do, since SQLAlchemy and listeners read and set it
    borrowed: bool = False  # it stands in for a test's connection, whose savepoints are older than it
    _begun: bool = False  # by a BEGIN in SQL, which suspends autocommit

    def __getattr__(self, name: str) -> Any:
        if name.startswith("execute"):  # shortcuts that would go round the cursor
            return lambda *args: getattr(self.cursor(), name)(*args)
        return getattr(self.checkout.dbapi, name)

    @property
    def commits_each_statement(self) -> bool:
        return self.autocommit and not (self._begun or self.party.marks)

    @property
    def can_move(self) -> bool:
        """Whether its session could go on with another connection, and miss nothing."""
        party = self.party
        return not (party.lost or party.unlocked or party.marks)

    @property
    def dbapi_connection(self) -> Self:
        return self

    @property
    def info(self) -> Any:
        return self.checkout.pooled.info

    @property
    def record_info(self) -> Any:
        return self.checkout.pooled.record_info

    @property
    def _connection_record(self) -> Any:
        """SQLAlchemy leaves here what would reset the connection's options, which a lease never changes."""
        return SimpleNamespace(finalize_callback=[], starttime=0)

    @property
    def driver_connection(self) -> Any:
        """Whatever is done with it counts as a write of this session's."""
        sharing = self.sharing
        sharing.require_usable()
        if self.checkout.dialect.is_async:  # outside a greenlet, so no savepoint can be taken
            sharing.journal.add(self.party, Kind.CALL, "")
        else:
            self.run(Kind.CALL, "")
        self.party.changed = True
        return self.checkout.raw

    def cursor(self, *args: Any, **options: Any) -> Cursor:
        return Cursor(self, args, options, None)

    def run(self, kind: Kind, sql: str, statement: Callable[[], Any] = tuple) -> None:
        """Without `statement`, the session only counts as having run one."""
        sharing, party = self.sharing, self.party
        turns = sharing.turns
        turns.take()
        try:
            if kind is not Kind.ROLLBACK_TO:  # never refused, which would hide the error that led to it
                sharing.require_usable()
                if party.failed or party.lost:
                    self._refuse()
            if kind > Kind.WRITE:
                self._control(kind, sql)
                return
            if sharing.database == "mysql" and kind is Kind.WRITE and commits_implicitly(sql):
                sharing.spoil(ended_early())
            sharing.prepare(party, kind, sql)
            try:
                self.checkout.watched(statement) if sharing.database == "sqlite" else statement()
            except BaseException as error:
                with suppress(Exception):
                    sharing.recover(party, error)
                    if self.commits_each_statement:
                        self.rollback()
                raise
        finally:
            turns.leave()

    def _refuse(self) -> None:
        if self.party.lost:
            raise SetupError("This session's writes were rolled back with the protected work. Roll it back.")
        raise self.checkout.dialect.loaded_dbapi.InternalError(
            "current transaction is aborted, commands ignored until end of transaction block"
        )

    def _control(self, kind: Kind, sql: str) -> None:
        if kind is Kind.END:
            self.sharing.spoil(ended_early())
        if kind is Kind.BEGIN:
            self._begun = True
            return
        party, name = self.party, savepoint_name(sql)
        if kind is Kind.SAVEPOINT:
            party.marks.append((name, self.sharing.journal.next_number))
            return
        position = max((at for at, mark in enumerate(party.marks) if mark[0] == name), default=None)
        if position is None:
            if not self.borrowed:
                raise self.checkout.dialect.loaded_dbapi.OperationalError(f"no such savepoint: {name}")
            self.commit() if kind is Kind.RELEASE else self.rollback()
        elif kind is Kind.RELEASE:
            del party.marks[position:]
            if self.borrowed and not party.marks:
                self.commit()
        else:
            del party.marks[position + 1 :]
            party.failed = False
            self.sharing.undo(party, party.since)

    def commit(self) -> None:
        sharing, party = self.sharing, self.party
        if party.failed:  # as PostgreSQL's own COMMIT would
            return self.rollback()
        self._begun = party.unlocked = False
        sharing.turns.take()
        try:
            if party.lost:
                self._refuse()
            if sharing.over and sharing.transaction.phase is Phase.ANSWERED:
                return None
            if sharing.concluded and not party.changed:
                return None
            sharing.require_usable()
            sharing.keep(party)
            party.marks.clear()
            party.changed = False
        finally:
            sharing.turns.leave()
        return None

    def rollback(self) -> None:
        sharing, party = self.sharing, self.party
        party.marks.clear()
        self._begun = party.failed = party.lost = party.changed = party.unlocked = False
        if not sharing.over and sharing.journal.pending(party) is not Kind.READ:
            sharing.turns.take()
            try:
                sharing.undo(party)
            finally:
                sharing.turns.leave()

    def close(self) -> None:
        if not self.party.given:
            self.rollback()
        self.is_valid = False

    def _close_special(self, transaction_reset: bool = False) -> None:
        self.close()

    def invalidate(self, error: BaseException | None = None, soft: bool = False) -> None:
        if not (soft or self.sharing.over):
            transaction = self.sharing.transaction
            transaction.fault = transaction.fault or Fault.LOST
        self.is_valid = soft

    def detach(self) -> None:
        raise SetupError("A connection cannot be detached inside protected work.")


class Cursor(Transient, weakref=True):
    """Makes the real cursor only for a statement that is sent."""

    _lease: Lease
    _args: tuple[Any, ...]
    _options: dict[str, Any]
    _roaming: Any  # gives another connection once the protected transaction has ended
    _real: Any = _UNOPENED

    description = property(attrgetter("_real.description"))
    rowcount = property(attrgetter("_real.rowcount"))
    fetchone = property(attrgetter("_real.fetchone"))
    fetchall = property(attrgetter("_real.fetchall"))
    close = property(attrgetter("_real.close"))

    def _opened(self) -> Any:
        if (real := self._real) is _UNOPENED:
            lease = self._lease
            if lease.sharing.database == "mysql":  # another session would cut a streamed result short
                real = lease.checkout.dbapi.cursor()
            else:
                real = lease.checkout.dbapi.cursor(*self._args, **self._options)
            force_setattr(self, "_real", real)
        return real

    def _send(self, method: str, sql: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Self:
        lease = self._lease
        text = sql if isinstance(sql, str) else sql.decode("latin-1") if isinstance(sql, bytes) else "?"
        kind = kind_of(text)
        if kind is Kind.CALL and lease.sharing.database == "sqlite":  # its functions cannot write
            kind = Kind.READ
        try:
            lease.run(kind, text, lambda: getattr(self._opened(), method)(sql, *args, **options))
        except Over:
            # Follow-up work that meets the commit waits for it, and goes on by itself if it succeeded.
            if not (self._roaming and lease.can_move and lease.sharing.wait_for_end()):
                raise
            force_setattr(self, "_real", self._roaming.current().cursor(*self._args, **self._options))
            getattr(self._real, method)(sql, *args, **options)
            return self
        party = lease.party
        if not party.changed:
            party.changed = kind is Kind.CALL or (
                kind is Kind.WRITE and bool(self.rowcount or self.description)
            )
        if lease.autocommit and lease.commits_each_statement:
            lease.commit()
        return self

    def execute(self, sql: Any, *args: Any, **options: Any) -> Self:
        return self._send("execute", sql, args, options)

    def executemany(self, sql: Any, *args: Any, **options: Any) -> Self:
        return self._send("executemany", sql, args, options)

    def executescript(self, sql: str) -> None:
        self._lease.sharing.spoil(ended_early())  # it commits first

    async def _async_soft_close(self) -> None:
        if soft_close := getattr(self._real, "_async_soft_close", None):
            await soft_close()

    def __getattr__(self, name: str) -> Any:
        if name in _CURSOR_WRITES:
            self._lease.run(Kind.WRITE, "")
            self._lease.party.changed = True
        return getattr(self._opened(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._opened(), name, value)

    def __iter__(self) -> Iterator[Any]:
        yield from self._real

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()
