"""Connections that skip an asyncpg pool's queue and timers, while protected work overlaps.

Each is reset as the pool would reset it, and its last user's proxy stops working.
"""

from typing import Any

from asyncpg.pool import PoolConnectionProxy


class Spares:
    """Of one pool."""

    def __init__(self, *, allowed: bool) -> None:
        self._allowed = allowed
        # With the pool's holder of each. If a connection closes, its holder goes back and gets another.
        self._kept: list[tuple[Any, Any]] = []

    async def keep(self, proxy: Any) -> None:
        holder, raw = proxy._holder, proxy._con
        pool, protocol = holder._pool, raw._protocol
        if not self._allowed or protocol.queries_count >= holder._max_queries or not protocol.is_connected():
            await holder.release(None)
            return
        try:
            if pool._reset is None:
                await raw.reset()
            else:
                await raw._reset()
                await pool._reset(raw)
        except BaseException:
            raw.terminate()
            raise
        proxy._detach()
        self._kept.append((holder, raw))
        if pool._queue._getters or pool._closing:
            self.give_back()

    def take(self) -> Any:
        """A proxy, as the pool gives it, or None."""
        while self._kept:
            holder, raw = self._kept[-1]
            pool = holder._pool
            if holder._generation == pool._generation and not (pool._closing or raw.is_closed()):
                del self._kept[-1]
                holder._proxy = PoolConnectionProxy(holder, raw)
                return holder._proxy
            self.give_way()
        return None

    def give_way(self) -> None:
        """For the rest of the application, which is about to ask the pool and must not wait for a spare."""
        if self._kept:
            holder, raw = self._kept.pop()
            if holder._con is raw:
                holder._release()
                holder._setup_inactive_callback()

    def give_back(self) -> None:
        while self._kept:
            self.give_way()
