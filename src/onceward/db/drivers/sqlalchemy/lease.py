"""What the pool hands out inside protected work: a stand-in for a connection of the session's own."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Self

from onceward.core.errors import SetupError
from onceward.core.ports import Fault
from onceward.core.transaction import Phase, ended_early
from onceward.db.drivers.sqlalchemy.journal import Party
from onceward.db.drivers.sqlalchemy.links import Checkout
from onceward.db.drivers.sqlalchemy.sharing import Over, Sharing
from onceward.db.drivers.sqlalchemy.statements import Kind, kind_of, savepoint_name
from onceward.db.mysql import commits_implicitly

_CURSOR_WRITES = {"callproc", "copy", "copy_expert", "copy_from"}


class Lease:
    """Takes the place of both the pool's proxy and the DBAPI connection."""

    is_detached = False

    def __init__(self, sharing: Sharing, checkout: Checkout, *, given: bool = False) -> None:
        self.sharing, self.checkout = sharing, checkout
        self.party = Party(given=given)
        self.is_valid = True
        self.autocommit = False  # named as the drivers do, since SQLAlchemy and listeners read and set it
        self._begun = False  # by a BEGIN in SQL, which suspends autocommit
        self.borrowed = False  # it stands in for a test's connection, whose savepoints are older than it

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
            self.run(Kind.CALL, "", lambda: None)
        self.party.changed = True
        return self.checkout.raw

    def cursor(self, *args: Any, **options: Any) -> "Cursor":
        if self.sharing.database == "mysql":  # another session's statement would cut a streamed result short
            args, options = (), {}
        return Cursor(self, args, options)

    def run(self, kind: Kind, sql: str, statement: Callable[[], Any]) -> Any:
        sharing, party = self.sharing, self.party
        sharing.turns.take()
        try:
            if kind is Kind.ROLLBACK_TO:  # never refused, which would hide the error that led to it
                return self._control(kind, sql)
            sharing.require_usable()
            if party.failed or party.lost:
                self._refuse()
            if kind is Kind.END or (
                sharing.database == "mysql" and kind is Kind.WRITE and commits_implicitly(sql)
            ):
                sharing.spoil(ended_early())
            if kind > Kind.WRITE:
                return self._control(kind, sql)
            sharing.prepare(party, kind, sql)
            try:
                return self.checkout.watched(statement)
            except BaseException as error:
                with suppress(Exception):
                    sharing.recover(party, error)
                    if self.commits_each_statement:
                        self.rollback()
                raise
        finally:
            sharing.turns.leave()

    def _refuse(self) -> None:
        if self.party.lost:
            raise SetupError("This session's writes were rolled back with the protected work. Roll it back.")
        raise self.checkout.dialect.loaded_dbapi.InternalError(
            "current transaction is aborted, commands ignored until end of transaction block"
        )

    def _control(self, kind: Kind, sql: str) -> None:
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


class Cursor:
    """Makes the real cursor only for a statement that is sent."""

    _lease: Lease
    _args: tuple[Any, ...]
    _options: dict[str, Any]
    _real: Any
    _afterwards: Callable[[], Any] | None = None  # makes a cursor once the protected transaction has ended

    def __init__(self, lease: Lease, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        vars(self).update(_lease=lease, _args=args, _options=options, _real=None)

    def _opened(self) -> Any:
        if self._real is None:
            vars(self)["_real"] = self._lease.checkout.dbapi.cursor(*self._args, **self._options)
        return self._real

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
            if not (self._afterwards and lease.can_move and lease.sharing.wait_for_end()):
                raise
            vars(self)["_real"] = self._afterwards()
            getattr(self._real, method)(sql, *args, **options)
            return self
        if kind is Kind.CALL or (kind is Kind.WRITE and (self._real.rowcount or self._real.description)):
            lease.party.changed = True
        if lease.commits_each_statement:
            lease.commit()
        return self

    def execute(self, sql: Any, *args: Any, **options: Any) -> Self:
        return self._send("execute", sql, args, options)

    def executemany(self, sql: Any, *args: Any, **options: Any) -> Self:
        return self._send("executemany", sql, args, options)

    def executescript(self, sql: str) -> None:
        self._lease.sharing.spoil(ended_early())  # it commits first

    @property
    def description(self) -> Any:
        return self._real and self._real.description

    @property
    def rowcount(self) -> Any:
        return -1 if self._real is None else self._real.rowcount

    def fetchall(self) -> Any:
        return self._real.fetchall()

    def close(self) -> None:
        if self._real is not None:
            self._real.close()

    async def _async_soft_close(self) -> None:
        if soft_close := getattr(self._real, "_async_soft_close", None):
            await soft_close()

    def __getattr__(self, name: str) -> Any:
        if name in _CURSOR_WRITES:
            self._lease.run(Kind.WRITE, "", lambda: None)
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
