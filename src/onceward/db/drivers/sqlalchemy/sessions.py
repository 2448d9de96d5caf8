"""What the ORM's sessions hold that the connection has not seen, and which of them an event is meant for."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.orm import Session, SessionTransactionOrigin

from onceward.db.drivers.sqlalchemy.lease import Lease
from onceward.db.drivers.sqlalchemy.roaming import Roaming
from onceward.db.drivers.sqlalchemy.sharing import Sharing
from onceward.db.drivers.sqlalchemy.statements import Kind


def bind_with_unsent_changes(session: Session, dialect: object) -> Any:
    if not session.in_transaction():
        return None
    changed = (*session.new, *session.deleted, *filter(session.is_modified, session.dirty))
    binds = (session.get_bind(kind) for kind in dict.fromkeys(map(type, changed)))
    return next((bind for bind in binds if bind.dialect is dialect), None)


def tie_event(sessions: Mapping[Session, Connection | None], sharing: Sharing, dialect: object) -> None:
    """Put a segment of the right session beneath the event that comes next, so that its rollback takes it.

    A flush would do that too, but an object may still lack a column.
    """
    journal = sharing.journal
    changing: list[Lease] = []
    begun: list[Lease] = []
    reading: list[Lease] = []
    for session, connection in sessions.items():
        open_one = session.get_nested_transaction() or session.get_transaction()
        if open_one is None or not open_one.is_active:
            continue
        bind = unsent = bind_with_unsent_changes(session, dialect)
        explicit = open_one.origin is not SessionTransactionOrigin.AUTOBEGIN
        if explicit and bind is None:
            with suppress(Exception):  # a session with several binds cannot choose without a class
                bind = session.get_bind()
        if bind is not None and bind.dialect is dialect:  # this also sends the savepoint of begin_nested()
            connection = session.connection(bind_arguments={"bind": bind})
        if (lease := _lease_of(connection, sharing)) is None:
            continue
        if unsent or journal.pending(lease.party) is Kind.WRITE:
            changing.append(lease)
        else:
            (begun if explicit else reading).append(lease)
    if owners := changing or begun:
        for lease in owners:
            lease.run(Kind.WRITE, "")
    elif all(each.kind < Kind.CALL for each in journal.segments):
        # There is nothing yet that the event could announce, so it must be what a reader goes on to write.
        for lease in reading:
            lease.run(Kind.LOCK, "")
            journal.segments[-1].awaits_write = True


def _lease_of(connection: Connection | None, sharing: Sharing) -> Lease | None:
    if connection is None or connection.closed or connection.invalidated:
        return None
    held: Any = connection.connection
    held = held.current() if isinstance(held, Roaming) else held
    if not isinstance(held, Lease) or held.sharing is not sharing:
        return None
    return None if held.commits_each_statement or held.party.failed or held.party.lost else held
