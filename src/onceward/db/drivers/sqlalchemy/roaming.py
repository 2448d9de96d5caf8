"""A session's connection, which may outlast the protected work that gave it out."""

from typing import Any

from onceward.core.transient import Transient
from onceward.db.drivers.sqlalchemy.lease import Cursor, Lease


class Roaming(Transient, dict=True, weakref=True):
    """A session's connection that outlives a transaction, as in a background task or a second attempt.

    It is a lease while that lasts, and afterwards whatever the pool then gives.
    """

    _pool: Any
    _held: Any

    def current(self) -> Any:
        held = self._held
        if isinstance(held, Lease) and held.sharing.over and held.can_move:
            fresh = self._pool.connect()
            self._held = fresh._held if isinstance(fresh, Roaming) else fresh
        return self._held

    def cursor(self, *args: Any, **options: Any) -> Any:
        held = self._held
        if type(held) is Lease and held.sharing.over:
            held = self.current()
        return Cursor(held, args, options, self) if type(held) is Lease else held.cursor(*args, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.current(), name)

    @property
    def is_valid(self) -> bool:
        return bool(self._held.is_valid)

    def commit(self) -> None:
        self._held.commit()

    def rollback(self) -> None:
        self._held.rollback()

    def close(self) -> None:
        self._held.close()

    def _close_special(self, transaction_reset: bool = False) -> None:
        self.close()
