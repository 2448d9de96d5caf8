"""One async face for the sync and the async outbox, as tests/library/drivers.py gives for the rest."""

import asyncio
import contextlib
import functools
import time

from onceward import Event
from onceward.core.runner import run_sync
from tests.library.drivers import Sql, done


class Outbox:
    def __init__(self, process):
        self.process, self.outbox = process, process.once.outbox

    def __getattr__(self, name):
        return functools.partial(self.process.call, getattr(self.outbox, name))

    async def inside(self, work):
        return await self.process.call(self.process.once.atomic, self.process.adapt(work))

    async def commit(self, *data, **options):
        """One transaction that emits an event for each of `data`. Gives their ids."""
        return await self.inside(
            lambda sql: done(self.outbox.emit_many([Event("made", each, **options) for each in data]))
        )

    def relay(self, send, **options):
        adapted = (lambda event: run_sync(send(event))) if self.process.sync else send
        return self.outbox.relay(adapted, **{"poll": 0.02, **options})

    async def drain(self, send, **options):
        return await self.process.call(self.relay(send, **options).drain)

    @contextlib.asynccontextmanager
    async def running(self, send, **options):
        relay = self.relay(send, **options)
        task = asyncio.create_task(self.process.call(relay.run))
        try:
            yield relay
        finally:
            relay.stop()
            await task

    def receiver(self, refuses=lambda event: None):
        return Receiver(Sql(None, self.process.sync), refuses)

    async def states(self):
        return [event.state for event in await self.events(limit=10_000)]

    async def until_states(self, *wanted):
        async def reached():
            return await self.states() == list(wanted)

        await eventually(reached)

    async def until_empty(self):
        async def empty():
            return not (await self.stats()).backlog

        await eventually(empty)


class Receiver:
    """`refuses(event)` gives an error to raise, an Event of threading's to wait for, or None."""

    def __init__(self, clock, refuses):
        self.clock, self.refuses = clock, refuses
        self.attempts, self.accepted = [], []

    async def __call__(self, event):
        self.attempts.append(event)
        refusal = self.refuses(event)
        if isinstance(refusal, BaseException):
            raise refusal
        if refusal:
            await self.clock.until(refusal)
        self.accepted.append(event)

    @property
    def data(self):
        return [event.data for event in self.accepted]


async def eventually(condition, timeout_s=90):
    deadline_s = time.monotonic() + timeout_s
    while not await done(condition()):
        assert time.monotonic() < deadline_s, "the condition never held"
        await asyncio.sleep(0.02)
