"""One async face for steps on every driver, a provider in memory, and a payout that uses both."""

import functools

from onceward.core.runner import run_sync
from tests.library.drivers import Sql, done, effect

WRITES = ["reserve", "settle"]


class Provider:
    """Charges once for each key, unless it `ignores_keys`. Each of `faults` spoils one request."""

    def __init__(self):
        self.requests, self.charges, self.faults = [], [], []
        self.ignores_keys = False

    async def charge(self, key):
        self.requests.append(key)
        fault = self.faults.pop(0) if self.faults else None
        if fault is ConnectionRefusedError:
            raise fault
        if self.ignores_keys or key not in self.charges:
            self.charges.append(key)
        if fault:
            raise fault("The answer was lost: secret-detail")
        return f"ch_{self.charges.index(key)}"


class Op:
    def __init__(self, op, process):
        self.op, self._process = op, process
        self.until = Sql(None, process.sync).until

    async def atomic(self, name, work):
        return await done(self.op.atomic(name, self._process.adapt(work)))

    async def call(self, name, send, **options):
        adapted = (lambda key: run_sync(send(key))) if self._process.sync else send
        return await done(self.op.call(name, adapted, **options))


def define(process, body, name="payout", **options):
    """Registers `async def body(op, payload)`, and gives an async function that runs it."""

    async def function(op, payload):
        return await body(Op(op, process), payload)

    registered = (lambda op, payload: run_sync(function(op, payload))) if process.sync else function
    operation = process.once.steps(name, **options)(registered)
    run = functools.partial(process.call, operation, scope="alice", key="k")
    run.operation = operation
    return run


def payout(send, **call_options):
    async def body(op, payload):
        await op.atomic("reserve", effect("reserve"))
        charge = await op.call("send", send, **call_options)
        return await op.atomic("settle", effect("settle", charge))

    return body


async def expire_leases(process):
    await process.sql("UPDATE onceward_leases SET due_at_ms = 1 WHERE due_at_ms IS NOT NULL")


async def age(process, hours):
    """As if that long had passed on the database's clock."""
    ms = int(hours * 3_600_000)
    await process.sql(
        f"UPDATE onceward_leases SET due_at_ms = due_at_ms - {ms}, "
        f"repeat_until_ms = CASE WHEN repeat_until_ms = 0 THEN 0 ELSE repeat_until_ms - {ms} END"
    )
