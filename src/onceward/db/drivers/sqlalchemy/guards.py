"""Keeps protected work from committing on any connection but its own.

The hooks are on SQLAlchemy's classes, so that they see every engine. Outside protected work, they do
little more than read a context variable.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, NoReturn
from weakref import ref

from sqlalchemy import Connection, Engine, event
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.orm import Session

from onceward.core.errors import SetupError
from onceward.core.ports import Fault
from onceward.core.transaction import CURRENT, Phase, Transaction
from onceward.db.drivers.sqlalchemy.follow_up import Reopened
from onceward.db.drivers.sqlalchemy.lease import Cursor, Lease
from onceward.db.drivers.sqlalchemy.roaming import Roaming
from onceward.db.drivers.sqlalchemy.statements import Kind, kind_of
from onceward.db.drivers.sqlalchemy.transaction import OLDER_SESSIONS, EngineLink

OTHER_DATABASES: ContextVar[tuple[object, ...]] = ContextVar("onceward_other_databases", default=())
_ONLY_READ = "onceward_only_read"  # in a connection's `info`: the protected work in which it began
_OLDER_SESSIONS_WATCHED = 4


@cache
def install() -> None:
    event.listen(Engine, "do_execute", _before_statement)
    event.listen(Engine, "do_executemany", _before_statement)
    event.listen(Engine, "do_execute_no_params", _before_statement)
    event.listen(Session, "after_transaction_create", _session_began)
    event.listen(Session, "after_begin", _session_began)
    # Not the `commit` event: any listener of that kind slows every statement of every engine.
    do_begin: Any = DefaultDialect.do_begin
    do_commit: Any = DefaultDialect.do_commit

    def noted_begin(dialect: Any, connection: Any) -> None:
        if (transaction := _open()) and dialect is not transaction.store.driver.source:
            connection.info[_ONLY_READ] = ref(transaction)
        do_begin(dialect, connection)

    def guarded_commit(dialect: Any, connection: Any) -> None:
        if (transaction := _open()) and not (
            _leased(connection) or _allowed(transaction, dialect) or _only_read(connection)
        ):
            dialect.do_rollback(connection)  # after a failed commit, SQLAlchemy does not
            _refuse(transaction, dialect)
        do_commit(dialect, connection)

    DefaultDialect.do_begin = noted_begin  # type: ignore[method-assign]
    DefaultDialect.do_commit = guarded_commit  # type: ignore[method-assign]
    _follow_into_executors()


def _follow_into_executors() -> None:
    """Unlike `asyncio.to_thread`, an executor passes no context on, so its jobs would commit apart."""
    submit: Any = ThreadPoolExecutor.submit

    @wraps(submit)
    def submit_inside(executor: Any, job: Any, /, *args: Any, **options: Any) -> Any:
        if (transaction := _open()) and isinstance(transaction.store.driver.source, DefaultDialect):
            job = partial(_inside, transaction, OTHER_DATABASES.get(), job)
        return submit(executor, job, *args, **options)

    ThreadPoolExecutor.submit = submit_inside  # type: ignore[method-assign]


def _inside(
    transaction: Transaction, allowed: tuple[object, ...], job: Callable[..., Any], /, *args: Any, **kw: Any
) -> Any:
    outside, others = CURRENT.set(transaction), OTHER_DATABASES.set(allowed)
    try:
        return job(*args, **kw)
    finally:
        OTHER_DATABASES.reset(others)
        CURRENT.reset(outside)


def _only_read(connection: Any) -> bool:
    """Whether every statement of a second engine's transaction was seen, and none could write."""
    began = getattr(connection, "info", {}).pop(_ONLY_READ, None)
    transaction = began and began()
    return transaction is not None and transaction.phase is Phase.OPEN


def _open() -> Transaction | None:
    transaction = CURRENT.get()
    return None if transaction is None or transaction.phase is Phase.ANSWERED else transaction


def _reopened() -> Reopened | None:
    link = getattr(CURRENT.get(), "link", None)
    return link.reopened if isinstance(link, EngineLink) else None


def _leased(connection: Any) -> bool:
    """False if a commit would be a real one."""
    return isinstance(connection._held if isinstance(connection, Roaming) else connection, Lease)


def _before_statement(cursor: Any, sql: str, *rest: Any) -> None:
    """A write is refused before its commit, which could come after the key's, or never be asked for."""
    if type(cursor) is Cursor or (transaction := CURRENT.get()) is None or rest[-1] is None:
        return
    dialect, kind = rest[-1].dialect, kind_of(sql)
    if transaction.phase is Phase.ANSWERED:
        if kind is Kind.WRITE and (reopened := _reopened()):
            reopened.written.add(rest[-1].root_connection)
        return
    if kind in (Kind.CALL, Kind.WRITE):
        rest[-1].root_connection.info.pop(_ONLY_READ, None)
    least = Kind.LOCK if dialect is transaction.store.driver.source else Kind.WRITE
    if (least <= kind <= Kind.WRITE or kind is Kind.END) and not _allowed(transaction, dialect):
        _refuse(transaction, dialect)


def _allowed(transaction: Transaction, dialect: object) -> bool:
    engines = [*OTHER_DATABASES.get()]
    each: Transaction | None = transaction
    while each is not None:
        engines += each.other_databases
        each = each.enclosing
    return dialect is not transaction.store.driver.source and any(
        getattr(engine, "dialect", None) is dialect for engine in engines
    )


def _refuse(transaction: Transaction, dialect: object) -> NoReturn:
    transaction.require_open()
    if dialect is transaction.store.driver.source:
        error = SetupError(
            "This session took its connection before the key was claimed, so it would commit apart from the "
            "key. Open the session inside the protected work, or commit or close it before. In a test that "
            "rolls its connection back afterwards, call onceward.sqlalchemy.use_connection(once, connection)."
        )
    else:
        error = SetupError(
            "The protected work wrote or committed on a second engine, which a rollback cannot undo. Use the "
            "engine that Onceward was given, or allow this one with other_databases=[engine]."
        )
    link = transaction.link
    if isinstance(link, EngineLink) and link.sharing:
        link.sharing.spoil(error)
    transaction.fault = Fault.FORBIDDEN
    raise error


def _session_began(session: Session, _: object, connection: Connection | None = None) -> None:
    transaction = _open()
    if transaction is None:
        if reopened := _reopened():
            reopened.began(session)
        if (this := ref(session)) not in (older := OLDER_SESSIONS.get()):
            OLDER_SESSIONS.set((this, *older[: _OLDER_SESSIONS_WATCHED - 1]))
    elif isinstance(transaction.link, EngineLink):
        transaction.link.watch(session, connection)
