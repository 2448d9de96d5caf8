"""The secrets behind preconditions, kept in the database unless the application gives its own."""

import secrets
import time

from onceward.core.ports import Link
from onceward.core.store import Store
from onceward.core.tokens import Preconditions
from onceward.db.own import own_transaction

_REFRESH_S = 30
# A new secret signs only when every process has had time to learn of it.
_SIGNS_AFTER_MS = 3 * _REFRESH_S * 1000


class StoredSecrets:
    def __init__(self, store: Store) -> None:
        self._store, self._sql = store, store.dialect.queries("secrets")
        self._cached: Preconditions | None = None
        self._stale_at_s = 0.0

    async def preconditions(self) -> Preconditions:
        now_s = time.monotonic()
        if self._cached is None or now_s >= self._stale_at_s:
            rows = await own_transaction(
                self._store, lambda link: link.fetch(self._sql["valid"], {}), read_only=True
            )
            self._cached = Preconditions([secret.encode() for (secret,) in rows])
            self._stale_at_s = now_s + _REFRESH_S
        return self._cached

    async def rotate(self, grace_ms: int) -> None:
        async def replace(link: Link) -> None:
            await link.execute(self._sql["delete_expired"], {})
            await link.execute(self._sql["retire"], {"after_ms": _SIGNS_AFTER_MS + grace_ms})
            await link.execute(
                self._sql["add"], {"secret": secrets.token_hex(32), "after_ms": _SIGNS_AFTER_MS}
            )

        await own_transaction(self._store, replace)
        self._cached = None
