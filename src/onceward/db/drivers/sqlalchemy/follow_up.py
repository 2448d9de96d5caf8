"""Sessions that a background task opens again, after the dependency that owned them has closed them.

Unprotected, that dependency would exit after the task. Here nobody would end what the task leaves open.
"""

import logging
from functools import cached_property
from typing import Any
from weakref import WeakSet

from msgspec import field
from sqlalchemy import Connection
from sqlalchemy.orm import Session

from onceward.core.transient import Transient

log = logging.getLogger("onceward")


class Reopened(Transient, dict=True):
    _closed: list[Session]
    _began: dict[Session, Any] = field(default_factory=dict)

    @cached_property
    def written(self) -> WeakSet[Connection]:
        return WeakSet()

    def began(self, session: Session) -> None:
        if session in self._closed:
            self._began[session] = session.get_transaction()

    def left_open(self) -> list[Session]:
        """Not those that another request has taken since, as it may a thread's scoped session."""
        return [each for each, began in self._began.items() if began and each.get_transaction() is began]

    def close(self) -> None:
        for session in self.left_open():
            if (
                session.new
                or session.deleted
                or any(map(session.is_modified, session.dirty))
                or any(each in self.written for each in self._began[session]._connections)
            ):
                log.error(
                    "A background task left changes in the request's session, and they were rolled back. "
                    "On a protected route dependencies exit before the task runs, so commit in the task."
                )
            session.close()
