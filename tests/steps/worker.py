"""A payout in a process of its own, which sends itself a signal at a chosen boundary."""

import asyncio
import contextlib
import signal
import sqlite3
import sys

from onceward import OncewardError
from onceward.core.transaction import Transaction
from tests.library.drivers import Database, effect
from tests.steps.payouts import define

KEYED = ["start", "reserve", "intent", "charge", "settle", "complete"]
UNKEYED = ["start", "reserve", "intent", "charge", "result", "settle", "complete"]
TOLD_TO_RETRY = 75


def boundaries(keyed):
    return [f"{side}-{event}" for event in (KEYED if keyed else UNKEYED) for side in ("before", "after")]


class Bank:
    """A provider whose charges outlive its callers."""

    def __init__(self, path, keyed):
        self.path, self.keyed = path, keyed
        self._sql(f"CREATE TABLE IF NOT EXISTS charges (key {'UNIQUE' if keyed else ''}, payout)")

    def _sql(self, text, *params):
        with contextlib.closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as conn:
            conn.execute("PRAGMA synchronous = OFF")
            return conn.execute(text, params).fetchall()

    def charge(self, key, payout):
        self._sql("INSERT OR IGNORE INTO charges VALUES (?, ?)", key, payout)
        return self.find(key)

    def find(self, key):
        return self._sql("SELECT max(rowid) FROM charges WHERE key = ?", key)[0][0]

    def payouts(self):
        return sorted(name for (name,) in self._sql("SELECT payout FROM charges"))


def define_payout(process, bank, lease, boundary=lambda: None):
    async def body(op, name):
        async def send(key):
            boundary()
            charge = bank.charge(key, name)
            boundary()
            return charge

        await op.atomic("reserve", effect(f"{name} reserve"))
        charge = await op.call("send", send, **({} if bank.keyed else {"key_lifetime": None}))
        return await op.atomic("settle", effect(f"{name} settle", charge))

    return define(process, body, lease=lease)


def main(driver, url, bank, name, signal_number):
    ahead = iter(boundaries(bank.keyed))
    commit = Transaction.commit

    def boundary():
        if next(ahead, None) == name:
            signal.raise_signal(signal_number)

    async def commit_between_boundaries(self):
        boundary()
        await commit(self)
        boundary()

    async def run():
        database = Database(driver, url)
        async with database.stack:
            # Only a frozen worker should lose its claim. On a busy machine, one that is to die can stall too.
            claim_timeout = 3 if signal_number == signal.SIGSTOP else 60
            process = await database.process(pool_size=1, claim_timeout=claim_timeout)
            Transaction.commit = commit_between_boundaries
            await define_payout(process, bank, 0.2, boundary)(key=name, payload=name)

    try:
        asyncio.run(run())
    except OncewardError as error:
        sys.exit(TOLD_TO_RETRY if error.retry_after_s else error)
