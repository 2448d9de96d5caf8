"""Real servers under more than they can serve. Alice floods from her hot account; Bob is another tenant."""

import asyncio
import statistics
from contextlib import ExitStack, closing

import pytest

from tests.overload.crowd import new_amount, once_only, until
from tests.support.postgres import query

MAX_QUEUE = 2048
EVERY_SITE = pytest.mark.parametrize("site", ["service", "middleware", "fastapi"], indirect=True)
# About 100 transfers a second, so that a slow machine can still send ten times as many.
SLOW_DOWN = """
CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.008); RETURN NEW; END';
CREATE TRIGGER dawdle BEFORE INSERT ON ledger_transfers FOR EACH ROW EXECUTE FUNCTION dawdle();
"""
SPEED_UP = "CREATE OR REPLACE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'"


async def served(site, account, times, padding=b""):
    with closing(site.client(account)) as client:
        async with asyncio.timeout(60):
            replies = [await client.transfer(padding=padding) for _ in range(times)]
    assert [reply.status for reply in replies] == [201] * times
    return replies


def with_status(replies, status):
    return [reply for reply in replies if reply.status == status]


async def test_at_ten_times_its_capacity_the_excess_is_refused_and_another_tenant_is_served(site):
    query(site.db, SLOW_DOWN)
    replies, enough = [], asyncio.Event()

    async def flood():
        with closing(site.client("hot")) as client:
            while not enough.is_set():
                replies.append(await client.transfer())

    crowd = asyncio.gather(*(flood() for _ in range(MAX_QUEUE + 500)))
    try:
        await until(lambda: len(replies) > 10 * max(len(with_status(replies, 201)), 500))
        bobs = await served(site, "own", 3)
    finally:
        enough.set()
        query(site.db, SPEED_UP)
        await crowd
    refused_s, served_s = (statistics.median(r.seconds for r in with_status(replies, s)) for s in (503, 201))
    assert refused_s < served_s  # a refusal does not first wait its turn
    assert site.growth_mb < 150
    site.verify([*replies, *bobs, *await served(site, "hot", 1)])


@EVERY_SITE
async def test_a_thousand_copies_of_one_key_leave_room_for_other_keys(site):
    amount, first = new_amount(), await served(site, "cold", 1)
    with ExitStack() as stack:
        clients = [stack.enter_context(closing(site.client("hot"))) for _ in range(1000)]
        with site.locked("hot"):
            await asyncio.gather(*(client.send(amount) for client in clients))
            await until(site.sessions_waiting_for_locks)
            others = await served(site, "cold", 5) + await served(site, "own", 5)
        copies = await asyncio.gather(*(client.reply() for client in clients))
    successes = with_status(copies, 201)
    assert len(successes) > 900  # the service's leaders give up on the lock after 5 s each
    assert sum("idempotent-replayed" not in reply.headers for reply in successes) == 1
    assert site.growth_mb < 100
    site.verify([*first, *copies, *others])


@EVERY_SITE
async def test_a_tenant_stuck_on_one_row_does_not_starve_another(site):
    bobs = await served(site, "own", 1)  # from which FastAPI's route learns to queue by scope
    with site.locked("hot"):
        stuck = asyncio.gather(*(once_only(site.client("hot")) for _ in range(300)))
        await until(lambda: site.sessions_waiting_for_locks() >= 8)
        bobs += await served(site, "own", 40)
    site.verify([*await stuck, *bobs])


@EVERY_SITE
async def test_large_bodies_that_wait_are_bounded_in_bytes(site):
    padding, replies = b" " * 1_000_000, await served(site, "own", 1)

    async def upload():
        replies.append(await once_only(site.client("hot"), padding=padding))

    with site.locked("hot"):
        crowd = asyncio.gather(*(upload() for _ in range(600)))
        await until(lambda: len(replies) >= 450)
        bobs = await served(site, "own", 1, b"" if site.name == "service" else padding)
    await crowd
    assert site.growth_mb < 450
    site.verify([*replies, *bobs, *await served(site, "hot", 3, padding)])


@EVERY_SITE
async def test_uploads_that_are_broken_off_give_their_memory_back(site):
    padding = b" " * 1_000_000
    for _ in range(300):
        with closing(site.client("hot")) as client:
            await client.send(new_amount(), padding, withhold_bytes=1)
    async with asyncio.timeout(60):
        while (reply := await once_only(site.client("hot"), padding=padding)).status == 503:
            await asyncio.sleep(0.1)
    assert reply.status == 201
    site.verify([reply])
