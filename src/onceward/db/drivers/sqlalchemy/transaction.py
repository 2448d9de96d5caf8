"""The link that the core sees. It passes Onceward's own statements on, and keeps the journal told of them."""

import re
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any
from weakref import ref

from msgspec import field
from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine
from sqlalchemy.orm import Session

from onceward.core.ports import BASE_SAVEPOINT, Link, Mode, Params, Rows
from onceward.core.runner import Operation
from onceward.core.transaction import Transaction
from onceward.core.transient import Transient
from onceward.db.drivers.sqlalchemy.follow_up import Reopened
from onceward.db.drivers.sqlalchemy.journal import Journal, Party, Segment, State
from onceward.db.drivers.sqlalchemy.lease import Lease
from onceward.db.drivers.sqlalchemy.links import Checkout
from onceward.db.drivers.sqlalchemy.sessions import bind_with_unsent_changes, tie_event
from onceward.db.drivers.sqlalchemy.sharing import POLL_S, Sharing, over, swallowed_error, uncommitted
from onceward.db.drivers.sqlalchemy.statements import Kind, kind_of
from onceward.db.drivers.sqlalchemy.turns import TaskTurns, ThreadTurns

_BLOCK_CONTROL = re.compile(r"(SAVEPOINT|RELEASE SAVEPOINT|ROLLBACK TO SAVEPOINT) (onceward_\d+)")
_MYSQL_MARK = "onceward_claimed"
_MARK_MYSQL = f"SAVEPOINT {_MYSQL_MARK}"
_FOLLOW_UP_GRACE_S = 1.0

# The last few to begin outside protected work, such as a middleware's.
OLDER_SESSIONS: ContextVar[tuple[ref[Session], ...]] = ContextVar("onceward_older_sessions", default=())


class _Use(Transient):
    thread: int
    worker: object
    objects: object  # the session's identity map, which closing it replaces


class _Loan(Transient):
    """The connection of the work, or of one block."""

    savepoint: str = ""
    block: Segment | None = None
    connection: Any = None
    party: Party = field(default_factory=partial(Party, given=True))


@lru_cache(64)
def _with_savepoint(mode: Mode, isolation: Any) -> Mode:
    return mode._replace(isolation=isolation, savepoint=True)


class EngineLink(Link):
    revocable = True
    reopened: Reopened | None = None

    def __init__(self, engine: Engine | AsyncEngine, checkout: Checkout, inner: Link, isolation: Any) -> None:
        self._engine, self.checkout, self._inner = engine, checkout, inner
        self.isolation = self._default_isolation = isolation
        self.autocommits, self.can_hold = inner.autocommits, inner.can_hold
        vars(self).update(in_transaction=inner.in_transaction, broken=inner.broken, fileno=inner.fileno)
        self.sharing: Sharing | None = None
        self.sessions: dict[Session, _Use] = {}  # those that the work used
        self._older: list[Session] = []  # open before it, with nothing unsent then
        self._connections: dict[Session, Connection] = {}  # the latest that each took from this engine
        self._loans = [_Loan()]
        self._spare: str | None = None
        self._committed = self._released = False

    def _mode(self, mode: Mode) -> Mode:
        self.isolation = mode.isolation or self._default_isolation
        self._inner.on_lost = self.on_lost
        return _with_savepoint(mode, self.isolation)

    async def begin(self, mode: Mode) -> None:
        self._spare = None
        await self._inner.begin(self._mode(mode))

    async def begin_and_claim(self, mode: Mode, sql: str, params: Params) -> Rows:
        rows = await self._inner.begin_and_claim(self._mode(mode), sql, params)
        self._spare = BASE_SAVEPOINT if self._inner.has_base_savepoint else None
        return rows

    async def begin_and_hold(self, mode: Mode, sql: str, params: Params) -> bool:
        held = await self._inner.begin_and_hold(self._mode(mode), sql, params)
        self.restartable = self._inner.restartable
        self._spare = BASE_SAVEPOINT if self.restartable else None
        return held

    async def hold(self, sql: str, params: Params) -> bool:
        return await self._own(self._inner.hold, sql, params)

    async def restart(self) -> bool:
        return await self._inner.restart()

    def start(self, transaction: Transaction) -> None:
        transaction.touch()  # every block then takes a savepoint, which `execute` sees
        transaction.kept = False
        turns = TaskTurns() if self.checkout.dialect.is_async else ThreadTurns()
        database = transaction.store.dialect.name
        self.sharing = Sharing(transaction, self._inner, Journal(self._spare), turns, database)
        for each in OLDER_SESSIONS.get():
            if (session := each()) and session.in_transaction() and not self._has_unsent_changes(session):
                self._older.append(session)

    def watch(self, session: Session, connection: Connection | None) -> None:
        sharing = self.sharing
        if sharing and not sharing.concluded:
            self.sessions[session] = _Use(threading.get_ident(), sharing.turns.worker(), session.identity_map)
            if connection is not None and connection.dialect is self.checkout.dialect:
                self._connections[session] = connection

    def lease(self) -> Lease:
        if self.sharing is None:
            raise over()
        return Lease(self.sharing, self.checkout)

    async def lend(self) -> Any:
        lease, loan = self.lease(), self._loans[-1]
        if loan.connection is None:
            lease.party = loan.party
            loan.connection = await self.checkout.call(self._connection_on, lease)
        return loan.connection

    def _connection_on(self, lease: Any) -> Any:
        """As `engine.begin()` gives it."""
        engine = self._engine
        connection = Connection(engine if isinstance(engine, Engine) else engine.sync_engine, lease)
        connection.begin()
        return connection if isinstance(engine, Engine) else AsyncConnection(engine, connection)

    async def _own[T](self, step: Callable[..., Awaitable[T]], sql: str, params: Any) -> T:
        sharing = self.sharing
        if sharing is None or sharing.over or sharing.concluded:
            self._spare = _MYSQL_MARK if sql == _MARK_MYSQL else None
            return await step(sql, params)
        await sharing.turns.wait()
        try:
            if sharing.journal.dead:
                await sharing.undo_dead()
            # A restart claims the key again, so after nothing but reads the claim needs no savepoint.
            if sharing.journal.segments or not (self.restartable and sharing.transaction.claiming_late):
                sharing.journal.add_own(kind_of(sql))
            return await step(sql, params)
        finally:
            sharing.turns.leave()

    async def fetch(self, sql: str, params: Params | None = None) -> Rows:
        return await self._own(self._inner.fetch, sql, params)

    async def execute(self, sql: str, params: Params | None = None) -> int:
        if params is None and self.sharing and (control := _BLOCK_CONTROL.fullmatch(sql)):
            await self.sharing.turns.wait()
            try:
                await self._control_block(self.sharing, sql, control[2])
            finally:
                self.sharing.turns.leave()
            return 0
        return await self._own(self._inner.execute, sql, params)

    async def execute_many(self, sql: str, params: Sequence[Params]) -> None:
        await self._own(self._inner.execute_many, sql, params)

    async def execute_before_commit(self, sql: str, params: Params) -> None:
        self._inner.commit_is_next = self.commit_is_next
        await self._own(self._inner.execute_before_commit, sql, params)

    async def _control_block(self, sharing: Sharing, sql: str, savepoint: str) -> None:
        journal, kind = sharing.journal, kind_of(sql)
        if kind is Kind.SAVEPOINT:
            await sharing.undo_dead()
            await self._inner.execute(sql)
            self._loans.append(_Loan(savepoint, journal.open_block(savepoint)))
            return
        loan = next((each for each in self._loans if each.savepoint == savepoint), None)
        if loan and loan.block and loan.block.state is State.BLOCK:
            if kind is Kind.RELEASE:  # sessions inside may still need their savepoints, so nothing is sent
                self._loans.remove(loan)
                loan.block.state = State.RIDING
                if loan.party.failed:
                    sharing.spoil(swallowed_error())
                sharing.keep(loan.party)
                loan.party.lost = True
                return
            del self._loans[self._loans.index(loan) :]
            journal.undo_block(loan.block, savepoint)
            loan.party.lost = True
        if kind is Kind.ROLLBACK_TO:
            await self._inner.execute(sql)

    async def before_event(self) -> None:
        sharing, loan = self.sharing, self._loans[-1]
        if sharing is None or not self.sessions:
            return
        if loan.block is None or sharing.journal.pending(loan.party) is not Kind.WRITE:  # else the block's
            sessions = {each: self._connections.get(each) for each in list(self.sessions)}
            await self.checkout.call(tie_event, sessions, sharing, self.checkout.dialect)

    async def conclude(self, *, refused: bool = False) -> None:
        sharing = self.sharing
        if sharing is None:
            return
        sharing.committing = not refused
        if sharing.concluded:
            return
        await sharing.turns.wait()
        sessions = (*self.sessions, *self._older)
        unfinished = not refused and (sharing.journal.parties() or any(map(Session.in_transaction, sessions)))
        if unfinished:
            await self._await_follow_up(sharing)
        try:
            for loan in self._loans:
                if loan.party.failed:
                    sharing.spoil(swallowed_error())
            if unfinished and any(map(self._has_unsent_changes, (*self.sessions, *self._older))):
                sharing.spoil(uncommitted())
            await sharing.conclude(refused=refused)
            sharing.concluded = True
        finally:
            sharing.turns.leave()

    async def _await_follow_up(self, sharing: Sharing) -> None:
        deadline_s = time.monotonic() + _FOLLOW_UP_GRACE_S
        while self._follow_up_is_writing(sharing) and time.monotonic() < deadline_s:
            sharing.turns.leave()
            await sharing.turns.sleep(POLL_S)
            await sharing.turns.wait()

    def _follow_up_is_writing(self, sharing: Sharing) -> bool:
        """A task or thread that the work started, and did not wait for, may be about to commit."""
        return sharing.writes_elsewhere() or any(
            sharing.turns.runs_elsewhere(use.worker) and self._has_unsent_changes(session)
            for session, use in list(self.sessions.items())
        )

    def _has_unsent_changes(self, session: Session) -> bool:
        return bind_with_unsent_changes(session, self.checkout.dialect) is not None

    async def commit(self) -> None:
        if sharing := self.sharing:
            if not (sharing.concluded and sharing.committing):
                await self.conclude()
            sharing.finish()
        await self._inner.commit()
        self._committed = True

    async def rollback(self) -> None:
        if (sharing := self.sharing) and not sharing.over:
            await sharing.turns.wait()  # for a statement that another thread or task is running
            sharing.finish()
            sharing.turns.leave()
        await self._inner.rollback()

    async def release(self) -> None:
        self._released, self.checkout.wanted = True, self.wanted
        await self._inner.release()
        if not self._committed:
            await self._rewind_sessions()
        self._forget()

    async def discard(self) -> None:
        if self._released:  # the connection may be someone else's by now
            return
        if self.sharing:
            self.sharing.finish()
        broken = self.cut or self.broken()
        with suppress(Exception):
            await self._inner.discard()
        await self.checkout.discard(broken=broken)
        if not self._committed:
            await self._rewind_sessions()
        self._forget()

    async def _rewind_sessions(self) -> None:
        """A session that outlives the attempt, as Flask's does, must not remember what was rolled back."""
        for session, use in list(self.sessions.items()):
            ours = use.thread == threading.get_ident() and not session._flushing  # or follow-up work has it
            if ours and not isinstance(session.bind, Connection):
                with suppress(Exception):  # its next use will say what is wrong with it
                    if session.in_transaction():
                        await self.checkout.call(session.rollback)
                    session.expire_all()

    def _forget(self) -> None:
        """These lead back to the link, and cycles would cost each request a share of the collector's time."""
        if self.sharing:
            used = list(self.sessions.items())
            self.reopened = Reopened([each for each, use in used if each.identity_map is not use.objects])
            self.sharing.ended = True
        self.sharing, self._loans, self.sessions, self._older = None, [], {}, []
        self._connections.clear()
        self._inner.on_lost = None

    def leftovers(self) -> Operation[None] | None:
        reopened, self.reopened = self.reopened, None
        return self.checkout.call(reopened.close) if reopened and reopened.left_open() else None
