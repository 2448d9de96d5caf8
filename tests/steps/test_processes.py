"""Real processes, killed or frozen on each side of every commit and of the call."""

import asyncio
import multiprocessing
import signal
import time

import psutil
import pytest

from onceward import InFlight, OutcomeUnknown, Unavailable
from tests.steps import worker
from tests.support.processes import wait_until

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pytest", "tests.steps.worker"])

pytestmark = pytest.mark.parametrize(
    ("driver", "keyed"),
    [
        ("sqlite3", True),
        ("aiosqlite", False),
        ("asyncpg-url", True),
        ("psycopg-url", False),
        ("sqlalchemy-pymysql", True),
        ("sqlalchemy-aiomysql", False),
    ],
)


@pytest.fixture
def bank(tmp_path, keyed):
    return worker.Bank(tmp_path / "bank.db", keyed)


@pytest.fixture
def start(driver, database_url, bank):
    started = []

    def start(boundary, signal_number):
        started.append(
            FORKS.Process(target=worker.main, args=(driver, database_url, bank, boundary, signal_number))
        )
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()
        process.close()


async def finish(run, name):
    """Retries as a client would. False if the operation is parked."""
    deadline = time.monotonic() + 60
    while True:
        try:
            return await run(key=name, payload=name, wait=0)
        except OutcomeUnknown as error:
            assert "awaits reconciliation" in str(error)
            return False
        except InFlight, Unavailable:
            assert time.monotonic() < deadline
            await asyncio.sleep(0.05)


async def check_books(once, bank):
    names = sorted(worker.boundaries(bank.keyed))
    assert bank.payouts() == names
    assert await once.effects() == [f"{name} {step}" for name in names for step in ("reserve", "settle")]
    assert await once.unfinished() == []


@pytest.mark.parametrize("finisher", ["client", "completer"])
async def test_killed_at_every_boundary(once, bank, start, finisher):
    names = worker.boundaries(bank.keyed)
    for name in names:
        process = start(name, signal.SIGKILL)
        process.join(60)
        assert process.exitcode == -signal.SIGKILL, name

    run = worker.define_payout(once, bank, lease=60)
    if finisher == "client":
        for name in names:
            await finish(run, name)
    else:
        while any(each.state != "parked" for each in await once.unfinished()):
            await once.complete()

    parked = await once.unfinished(parked=True)
    in_doubt = {"after-intent", "before-charge", "after-charge", "before-result"}
    assert {each.key for each in parked} == (set() if bank.keyed else in_doubt)
    for each in parked:
        charge = bank.find(each.provider_key)
        await once.resolve(each, "done" if charge else "not-done", charge)
    assert await once.complete() == len(parked)

    replays = {name: (await finish(run, name)).replayed for name in names}
    # Nothing was stored of this one, so only its client can know of it.
    assert [name for name in names if not replays[name]] == ["before-start"] * (finisher == "completer")
    await check_books(once, bank)


async def test_frozen_past_its_lease_at_every_boundary(database, bank, start):
    once = await database.process(lock_timeout=0.2)
    run = worker.define_payout(once, bank, lease=60)
    names = worker.boundaries(bank.keyed)
    # A SQLite writer that is frozen before its commit keeps the file locked.
    for group in [[name] for name in names] if database.sqlite else [names]:
        frozen = {}
        for name in group:
            frozen[name] = start(name, signal.SIGSTOP)
            status = psutil.Process(frozen[name].pid).status
            wait_until(lambda status=status: status() == psutil.STATUS_STOPPED)
        for name in group:
            if not (database.sqlite and name.startswith("before") and name != "before-charge"):
                assert await finish(run, name) or not bank.keyed
        for name, process in frozen.items():
            psutil.Process(process.pid).resume()
            process.join(60)
            assert process.exitcode in (0, worker.TOLD_TO_RETRY), name
            assert await finish(run, name), name
    await check_books(once, bank)
