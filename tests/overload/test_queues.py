"""Who waits, who goes next and who is refused."""

import asyncio
from collections import Counter

import psycopg
import pytest

from onceward import AsyncOnceward, Item, Unavailable
from onceward.core.flights import Flights
from onceward.core.gate import Budget, Gate
from onceward.core.records import Record
from onceward.core.runner import ASYNC
from onceward.web import asgi_upload
from onceward.web.asgi import IdempotencyMiddleware
from tests.overload.crowd import until
from tests.support.postgres import query

KEY, OTHER_KEY = ("alice", "pay", "1"), ("alice", "pay", "2")


async def started(*waits):
    tasks = [asyncio.create_task(wait) for wait in waits]
    await settled()
    return tasks


async def settled():
    for _ in range(3):
        await asyncio.sleep(0)


async def test_the_last_place_is_kept_for_a_scope_that_has_none():
    gate = Gate(places=5, max_queue=9, timeout_s=60)
    alices = await started(*(gate.enter(ASYNC, "alice") for _ in range(5)))
    assert [task.done() for task in alices] == [True] * 4 + [False]
    for _ in range(3):
        await asyncio.wait_for(gate.enter(ASYNC, "bob"), 30)
        gate.leave("bob")
    await settled()
    assert not alices[-1].done()
    gate.leave("alice")
    await asyncio.wait_for(alices[-1], 30)


async def test_a_free_place_goes_to_the_scope_that_has_fewest():
    gate = Gate(places=4, max_queue=9, timeout_s=60)
    await started(*(gate.enter(ASYNC, scope) for scope in ("alice", "alice", "bob", "bob")))
    alice, bob = await started(gate.enter(ASYNC, "alice"), gate.enter(ASYNC, "bob"))
    gate.leave("bob")
    await settled()
    assert bob.done() and not alice.done()
    gate.leave("bob")
    await asyncio.wait_for(alice, 30)


async def test_the_key_with_most_copies_loses_those_past_the_bound():
    flights, record = Flights(3, counts := Counter()), Record("completed", b"", b"V1")
    assert flights.lead(KEY) and flights.lead(OTHER_KEY)
    copies = await started(*(flights.follow(ASYNC, key, 60) for key in [KEY] * 5 + [OTHER_KEY]))
    flights.land(KEY, record)
    flights.land(OTHER_KEY, record)
    results = await asyncio.gather(*copies, return_exceptions=True)
    assert [type(result) for result in results] == [Record] * 2 + [Unavailable] * 3 + [Record]
    assert counts["overloads"] == 3


async def test_a_leader_that_fails_wakes_one_copy_and_a_cancelled_one_passes_that_on():
    flights = Flights(9, Counter())
    flights.lead(KEY)
    first, second, third = await started(*(flights.follow(ASYNC, KEY, 60) for _ in range(3)))
    flights.land(KEY, None)
    first.cancel()
    assert await asyncio.wait_for(second, 30) is None
    await settled()
    assert not third.done()
    assert flights.lead(KEY)
    flights.land(KEY, record := Record("completed", b"", b"V1"))
    assert await third == record


def test_one_scope_gets_half_of_the_budget_unless_its_request_is_alone():
    budget = Budget(100)
    budget.grow("alice", 0, 90)
    budget.grow("alice", 90, 150)
    budget.release("alice", 150)
    budget.grow("alice", 0, 30)
    budget.grow("alice", 0, 20)
    with pytest.raises(Unavailable):
        budget.grow("alice", 20, 21)
    budget.grow("bob", 0, 25)
    with pytest.raises(Unavailable):
        budget.grow("carol", 0, 13)


async def test_a_scope_that_keeps_asking_for_a_locked_row_is_batched_apart(postgres_url):
    query(postgres_url, "CREATE TABLE hot AS SELECT 1 AS id")
    batches = []

    async def work(conn, items):
        batches.append([item.key for item in items])
        if any(item.context for item in items):
            await conn.execute("SELECT FROM hot FOR UPDATE")
        return [None] * len(items)

    async with AsyncOnceward(postgres_url, lock_timeout=600) as once:
        await once.migrate()
        batcher = once.batcher(work, timeout=600)

        def run(scope, key, hot=False):
            return batcher.run(Item(scope=scope, operation="pay", key=key, context=hot))

        with psycopg.connect(postgres_url) as holder:
            holder.execute("SELECT FROM hot FOR UPDATE")
            stuck = await started(run("alice", "a1", hot=True))
            await until(lambda: len(batches) == 2)  # the second is a1 alone
            await asyncio.gather(run("alice", "a2"), run("bob", "b1"), run("alice", "a3"), run("carol", "c1"))
            assert sorted(batches[2:]) == [["a2", "a3"], ["b1", "c1"]]
        await stuck[0]
        await asyncio.gather(run("alice", "a4"), run("bob", "b2"))
        assert batches[-1] == ["a4", "b2"]


async def test_clients_that_stall_and_hooks_that_hang_keep_no_connection_or_allowance(
    sqlite_url, monkeypatch
):
    monkeypatch.setattr(asgi_upload, "_SILENT_UPLOAD_S", 0.01)
    never, statuses = asyncio.Event(), []

    async def app(scope, receive, send):
        if scope["path"] == "/hook":
            once.on_commit(lambda: statuses.append("hook") or never.wait())
        await send({"type": "http.response.start", "status": 201, "headers": []})
        await send({"type": "http.response.body", "body": b""})

    async def post(path, body=b"", *, uploads=True, reads=True):
        messages = [{"type": "http.request", "body": body, "more_body": not uploads}]

        async def receive():
            return messages.pop() if messages else await never.wait()

        async def send(message):
            if "status" in message:
                statuses.append(message["status"])
            if not reads:
                await never.wait()

        scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
        await protected({**scope, "headers": [(b"idempotency-key", path.encode())]}, receive, send)

    async with AsyncOnceward(sqlite_url, max_held_bytes=1) as once:  # with one connection to write
        await once.migrate()
        protected = IdempotencyMiddleware(app, once=once, scope=lambda _: "alice", effects="database")
        hanging = await started(post("/reader", reads=False), post("/hook"))
        await until(lambda: len(statuses) == 2)
        await post("/upload", bytes(100_000), uploads=False)
        await post("/upload", bytes(100_000))
        assert statuses[2:] == [503, 201]
        never.set()
        await asyncio.gather(*hanging)
