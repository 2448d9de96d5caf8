"""Keeps protected work from committing on any connection but its own.

The hooks are on SQLAlchemy's classes, so that they see every engine. Outside protected work, each one
reads a context variable and returns.
"""

import threading
from contextvars import ContextVar
from functools import cache
from typing import Any, NoReturn

from sqlalchemy import Engine, event
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.orm import Session

from onceward.core.errors import SetupError
from onceward.core.ports import Fault
from onceward.core.transaction import CURRENT, Phase, Transaction
from onceward.db.drivers.sqlalchemy_lease import Cursor, Lease, Roaming
from onceward.db.drivers.sqlalchemy_statements import Kind, kind_of
from onceward.db.drivers.sqlalchemy_transaction import EngineLink

OTHER_DATABASES: ContextVar[tuple[object, ...]] = ContextVar("onceward_other_databases", default=())


@cache
def install() -> None:
    event.listen(Engine, "do_execute", _before_statement)
    event.listen(Engine, "do_executemany", _before_statement)
    event.listen(Engine, "do_execute_no_params", _before_statement)
    event.listen(Session, "after_transaction_create", _session_began)
    event.listen(Session, "after_begin", _session_began)
    # Not the `commit` event: any listener of that kind slows every statement of every engine.
    do_commit: Any = DefaultDialect.do_commit

    def guarded_commit(dialect: Any, connection: Any) -> None:
        if (transaction := _open()) and not _leased(connection) and not _allowed(transaction, dialect):
            dialect.do_rollback(connection)  # after a failed commit, SQLAlchemy does not
            _refuse(transaction, dialect)
        do_commit(dialect, connection)

    DefaultDialect.do_commit = guarded_commit  # type: ignore[method-assign]


def _open() -> Transaction | None:
    transaction = CURRENT.get()
    return None if transaction is None or transaction.phase is Phase.ANSWERED else transaction


def _leased(connection: Any) -> bool:
    return isinstance(connection, Lease) or (isinstance(connection, Roaming) and connection.leased)


def _before_statement(cursor: Any, sql: str, *rest: Any) -> None:
    """A write is refused before its commit, which could come after the key's, or never be asked for."""
    if (transaction := _open()) is None or isinstance(cursor, Cursor) or rest[-1] is None:
        return
    dialect, kind = rest[-1].dialect, kind_of(sql)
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


def _session_began(session: Session, *_: object) -> None:
    link = getattr(_open(), "link", None)
    if isinstance(link, EngineLink):
        link.sessions[session] = threading.get_ident()
