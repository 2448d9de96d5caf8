"""What the ORM's sessions hold that the connection has not seen, and which of them an event is meant for."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, SessionTransactionOrigin

from onceward.db.drivers.sqlalchemy_lease import Lease
from onceward.db.drivers.sqlalchemy_roaming import Roaming
from onceward.db.drivers.sqlalchemy_sharing import Sharing
from onceward.db.drivers.sqlalchemy_statements import Kind


def bind_with_unsent_changes(session: Session, dialect: object) -> Any:
    if not session.in_transaction():
        return None
    changed = (*session.new, *session.deleted, *filter(session.is_modified, session.dirty))
    binds = (session.get_bind(kind) for kind in dict.fromkeys(map(type, changed)))
    return next((bind for bind in binds if bind.dialect is dialect), None)


def tie_event(sessions: Iterable[Session], sharing: Sharing, dialect: object) -> None:
    """Put a segment of the right session beneath the event that comes next, so that its rollback takes it.

    A flush would do that too, but an object may still lack a column.
    """
    journal = sharing.journal
    changing, begun, reading = [], [], []
    for session in sessions:
        open_one = session.get_nested_transaction() or session.get_transaction()
        if open_one is None or not open_one.is_active:
            continue
        unsent = bind_with_unsent_changes(session, dialect)
        if (lease := _lease_of(session, unsent, sharing, dialect)) is None:
            continue
        if unsent or journal.pending(lease.party) is Kind.WRITE:
            changing.append(lease)
        elif open_one.origin is not SessionTransactionOrigin.AUTOBEGIN:
            begun.append(lease)
        else:
            reading.append(lease)
    if owners := changing or begun:
        for lease in owners:
            lease.run(Kind.WRITE, "", lambda: None)
    elif all(each.kind < Kind.CALL for each in journal.segments):
        # There is nothing yet that the event could announce, so it must be what a reader goes on to write.
        for lease in reading:
            lease.run(Kind.LOCK, "", lambda: None)
            journal.segments[-1].awaits_write = True


def _lease_of(session: Session, bind: Any, sharing: Sharing, dialect: object) -> Lease | None:
    with suppress(UnboundExecutionError):
        bind = bind or session.get_bind()
    if bind is None or bind.dialect is not dialect:
        return None
    held: Any = session.connection(bind_arguments={"bind": bind}).connection
    held = held.current() if isinstance(held, Roaming) else held
    if not isinstance(held, Lease) or held.sharing is not sharing:
        return None
    return None if held.commits_each_statement or held.party.failed or held.party.lost else held
