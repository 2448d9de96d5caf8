"""Work that has not reached the database yet."""

import asyncio
import contextlib
import sqlite3

from onceward import AsyncOnceward, Item


async def test_a_key_that_waits_for_a_batch_is_in_flight(postgres_url):
    started, release = asyncio.Event(), asyncio.Event()

    async def work(conn, items):
        started.set()
        await release.wait()
        return [None] * len(items)

    async with AsyncOnceward(postgres_url) as once:
        await once.migrate()
        batcher = once.batcher(work)
        names = {"scope": "alice", "operation": "pay"}
        running = asyncio.create_task(batcher.run(Item(**names, key="running")))
        await started.wait()
        queued = asyncio.create_task(batcher.run(Item(**names, key="queued")))
        await asyncio.sleep(0)
        found = [await once.look_up(**names, key=key) for key in ("running", "queued", "other")]
        queued.cancel()
        await asyncio.wait([queued])
        withdrawn = await once.look_up(**names, key="queued")
        release.set()
        await running
    assert [each and each.state for each in [*found, withdrawn]] == ["in-flight", "in-flight", None, None]


async def test_a_cancelled_caller_stops_waiting_for_sqlites_write_lock(sqlite_url):
    async with AsyncOnceward(sqlite_url, lock_timeout=600) as once:
        await once.migrate()
        with contextlib.closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as other:
            other.execute("BEGIN IMMEDIATE")
            waiting = asyncio.create_task(once.atomic(lambda conn: None))
            await asyncio.sleep(0.2)
            waiting.cancel()
            ended, _ = await asyncio.wait([waiting], timeout=20)
        assert ended
        assert await once.atomic(lambda conn: 1) == 1
