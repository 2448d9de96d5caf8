"""Lets a request queue for the database before its framework has parsed it.

A parsed request is several times the size of its bytes, and a queue of them crowds the processor's cache.
The place is taken in the name that the credentials last proved to have. It is kept only while the request
does not yield to the event loop, so a slow authentication holds neither a place nor a connection.
"""

import asyncio
import time

from onceward.core.gate import Gate
from onceward.core.transaction import CURRENT
from onceward.core.transient import Transient
from onceward.web.guarded import Guarded

_PAUSE_S = 30  # a request that loses its place queues twice, so its route stops trying for this long


class EarlyPlace(Transient):
    _guarded: Guarded
    _caller: str
    _gate: Gate | None = None

    async def wait(self) -> None:
        guarded = self._guarded
        self._gate = await guarded.store.write_gate.enter(guarded.runner, self._caller)
        asyncio.get_running_loop().call_soon(self._lapse)

    def take(self, caller: str) -> Gate | None:
        """The gate, if `caller` is now inside it and must leave it."""
        if self._gate is None:
            self._guarded.queues_early_from_s = time.monotonic() + _PAUSE_S
        if caller != self._caller:
            return None
        gate, self._gate = self._gate, None
        return gate

    def _lapse(self) -> None:
        if self._gate:
            self._gate.leave(self._caller)
            self._gate = None


def early_place(guarded: Guarded, line: str) -> EarlyPlace | None:
    """None for a stranger, whose flood would otherwise take turns from those who can authenticate."""
    caller = guarded.callers.likely(line)
    if caller and time.monotonic() >= guarded.queues_early_from_s and CURRENT.get() is None:
        return EarlyPlace(guarded, caller)
    return None
