"""Carries out the journal's plans on the one connection, for one session at a time."""

import time
from typing import NoReturn

from onceward.core.errors import SetupError, Unavailable
from onceward.core.ports import Fault, Link
from onceward.core.transaction import Phase, Transaction, ended_early
from onceward.core.transient import Transient
from onceward.db.drivers.sqlalchemy.journal import Journal, Party, interleaved
from onceward.db.drivers.sqlalchemy.statements import Kind
from onceward.db.drivers.sqlalchemy.turns import TaskTurns, ThreadTurns

POLL_S = 0.002
_LONGEST_COMMIT_S = 10.0


class Over(SetupError):
    """The protected transaction takes no more statements."""


def swallowed_error() -> SetupError:
    return SetupError(
        "The protected work caught a database error and went on, but the database had already failed "
        "the transaction. Put the statement that may fail in conn.begin_nested()."
    )


class Sharing(Transient):
    """Methods that are not async are called by SQLAlchemy, with the turn taken."""

    transaction: Transaction
    inner: Link
    journal: Journal
    turns: TaskTurns | ThreadTurns
    database: str
    error: SetupError | None = None  # why nothing may commit, even if the handler swallowed it
    concluded: bool = False
    over: bool = False
    committing: bool = False
    ended: bool = False

    def finish(self) -> None:
        self.over = True
        for each in self.journal.segments:
            if each.owner and each.kind is Kind.WRITE:
                each.owner.lost = True

    def wait_for_end(self) -> bool:
        """True once a commit that was under way has succeeded or failed."""
        deadline_s = time.monotonic() + _LONGEST_COMMIT_S
        while self.committing and not self.ended and time.monotonic() < deadline_s:
            self.turns.drive(self.turns.sleep(POLL_S))
        return self.committing and self.ended

    def writes_elsewhere(self) -> bool:
        """Whether another task or thread is between a write and its commit."""
        return any(
            not party.given
            and self.journal.pending(party) is Kind.WRITE
            and self.turns.runs_elsewhere(party.worker)
            for party in self.journal.parties()
        )

    def spoil(self, error: SetupError) -> NoReturn:
        self.error = self.error or error
        raise error

    def require_usable(self) -> None:
        transaction = self.transaction
        if self.concluded or self.over or transaction.phase is not Phase.OPEN:
            raise over()
        if self.error:
            raise SetupError(*self.error.args)
        if transaction.fault or self.inner.broken():
            raise Unavailable("The database ended the protected transaction. Retry under the same key.")

    def prepare(self, party: Party, kind: Kind, sql: str) -> None:
        """Before one of a session's statements."""
        journal = self.journal
        if kind is not Kind.READ:
            party.worker = self.turns.holder()
        if kind is Kind.WRITE and journal.continues(party, sql):
            return
        if journal.dead:
            self.turns.drive(self.undo_dead())
        # On PostgreSQL a read that fails needs a savepoint to return to as well.
        if kind is Kind.READ and self.database != "postgres":
            return
        if journal.spare is None and not journal.on_top(party):
            self.turns.drive(self._take_savepoint())
        if kind is not Kind.READ:
            try:
                journal.add(party, kind, sql)
            except SetupError as error:
                self.spoil(error)

    async def _take_savepoint(self) -> None:
        link = self.transaction.link
        link.savepoints += 1
        name = f"onceward_{link.savepoints}"
        try:
            if merged := self.journal.compact():
                await self.inner.execute(f"RELEASE SAVEPOINT {merged}")
            await self.inner.execute(f"SAVEPOINT {name}")
        except BaseException as error:
            self._doom(error)
            raise
        self.journal.spare = name

    async def undo_dead(self) -> None:
        if savepoint := self.journal.take_dead():
            await self._return_to(savepoint)

    async def _return_to(self, savepoint: str) -> None:
        if self.error or self.transaction.fault or self.transaction.phase is not Phase.OPEN:
            return
        try:
            await self.transaction.roll_back_to(savepoint)
        except BaseException as error:
            self._doom(error)
            raise

    def _doom(self, error: BaseException) -> None:
        """The journal no longer describes the connection."""
        transaction = self.transaction
        transaction.note(error)
        if transaction.store.classify(error) is Fault.FORBIDDEN:
            self.error = self.error or ended_early()
        transaction.fault = transaction.fault or (None if self.error else Fault.LOST)

    def recover(self, party: Party, error: BaseException) -> None:
        """After a statement of `party` raised. The other sessions go on as if it had its own connection."""
        transaction = self.transaction
        transaction.note(error)
        if not isinstance(error, Exception) or transaction.store.classify(error) is Fault.LOST:
            transaction.fault = transaction.fault or Fault.LOST
        if transaction.fault or self.inner.broken():
            return
        if not self.inner.in_transaction():  # SQLite's ON CONFLICT ROLLBACK
            self.error = self.error or ended_early()
        elif self.database == "postgres":
            self.turns.drive(self._recover(party))

    async def _recover(self, party: Party) -> None:
        try:
            await self.inner.execute("SELECT 1")  # an error that the driver raised itself spoils nothing
        except Exception:
            party.failed = True
        else:
            return
        journal = self.journal
        journal.end(party, keep=False, since=party.since)
        if savepoint := journal.take_dead() or journal.spare:
            await self._return_to(savepoint)

    def keep(self, party: Party) -> None:
        self.journal.end(party, keep=True)
        if party.changed:
            self.transaction.kept = True
        if self.journal.dead:
            try:
                self.journal.check()
            except SetupError as error:
                self.spoil(error)

    def undo(self, party: Party, since: int = 0) -> None:
        """What cannot be undone is reported at the commit, so as not to hide the error behind a rollback."""
        self.journal.end(party, keep=False, since=since)
        if self.journal.dead and not (self.over or self.concluded or self.inner.broken()):
            self.turns.drive(self.undo_dead())

    async def conclude(self, *, refused: bool) -> None:
        """Open sessions roll back, as they would when closed. Under a success, their writes are a mistake."""
        if self.error:
            raise self.error
        journal = self.journal
        for party in journal.parties():
            pending = journal.pending(party)
            if pending is Kind.WRITE and not (refused or party.given):
                self.spoil(uncommitted())
            party.lost = pending is Kind.WRITE and not party.given
            party.unlocked = pending is Kind.LOCK
            journal.end(party, keep=party.given or pending < Kind.CALL)
        if journal.dead:
            await self.undo_dead()
            self.require_usable()
            if journal.dead:
                self.spoil(interleaved())


def over() -> SetupError:
    return Over("The protected transaction is over, so this code can no longer use it.")


def uncommitted() -> SetupError:
    return SetupError(
        "The protected work succeeded while a session still held uncommitted changes, which could only "
        "commit apart from the key. Nothing was committed. Commit or roll back the session before answering."
    )
