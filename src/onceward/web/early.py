"""Lets a request queue for the database before its framework has parsed it.

A parsed request is several times the size of its bytes, and a queue of them crowds the processor's cache.
The place is taken in the name that the credentials last proved to have. It is kept only while the request
does not yield to the event loop, so a slow authentication holds neither a place nor a connection.
"""

import asyncio
import time

from onceward.core.gate import Gate
from onceward.core.records import Claim
from onceward.core.transaction import CURRENT
from onceward.core.transient import Transient
from onceward.web.guarded import Guarded

_PAUSE_S = 30  # a request that loses its place queues twice, so its route stops trying for this long


class EarlyPlace(Transient):
    _guarded: Guarded
    _caller: str
    _gate: Gate | None

    def take(self, caller: str) -> Gate | None:
        """The gate, if `caller` is now inside it and must leave it."""
        if self._gate is None:
            self._guarded.queues_early_from_s = time.monotonic() + _PAUSE_S
        if caller != self._caller:
            return None
        gate, self._gate = self._gate, None
        return gate

    def lapse(self) -> None:
        if self._gate:
            self._gate.leave(self._caller)
            self._gate = None


async def queue_early(guarded: Guarded, line: str, claim: Claim) -> EarlyPlace | None:
    """Not for strangers, whose flood would take others' turns, nor for a copy, which needs no place."""
    caller, store = guarded.callers.likely(line), guarded.store
    if not caller or time.monotonic() < guarded.queues_early_from_s or CURRENT.get():
        return None
    identity = caller, claim.operation, claim.key
    if not store.flights.lead(identity):
        return None
    try:
        place = EarlyPlace(guarded, caller, await store.write_gate.enter(guarded.runner, caller))
    finally:
        store.flights.land(identity, None)  # it leads again once it is identified, before a copy can wake
    asyncio.get_running_loop().call_soon(place.lapse)
    return place
