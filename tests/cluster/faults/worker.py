"""Runs a module as `python -m` would, with the bug that PLANTED_BUG names and a clock that is off."""

import os
import runpy
import sys
import time


def record_apart():
    """As a store beside the database would: the effect commits first, and the record afterwards."""
    from onceward.core.transaction import Transaction

    complete = Transaction.complete

    async def in_two_commits(transaction, results):
        if results:
            await transaction.commit()
            await transaction.claim(transaction.store.mode, transaction.claims)
        await complete(transaction, results)

    Transaction.complete = in_two_commits


def unconfirmed_replay():
    """A replay is answered from the primary alone."""
    from onceward.db.postgres import Postgres

    async def skip(dialect, link):
        pass

    Postgres.confirm = skip


def unchecked_token():
    from onceward import Preconditions

    Preconditions.check_token = lambda *arguments, **options: None


BUGS = {bug.__name__: bug for bug in (record_apart, unconfirmed_replay, unchecked_token)}

if __name__ == "__main__":
    if name := os.environ.get("PLANTED_BUG"):
        BUGS[name]()
    if offset := int(os.environ.get("CLOCK_OFFSET_SECONDS", 0)):
        import time_machine

        time_machine.travel(time.time() + offset).start()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
