import asyncio
import random
import threading

import pytest

from onceward import InFlight, InvalidKey, InvalidRequest, Item, KeyReused, Outcome, SetupError, Unavailable
from tests.library.drivers import effect, reached
from tests.library.test_run import held


def item(key, payload=None, scope="alice", **options):
    return Item(scope=scope, operation="pay", key=key, payload=payload, **options)


class Work:
    """Writes each item's key, refuses the context "refuse", and raises on "poison"."""

    def __init__(self):
        self.batches = []

    async def __call__(self, sql, items):
        self.batches.append([each.key for each in items])
        results = []
        for each in items:
            if each.context == "refuse":
                results.append(LookupError(each.key))
                continue
            results.append(await effect(each.key, each.key)(sql))
            if each.context == "poison":
                raise ValueError(each.key)
        return results


def summary(results):
    return [type(each) if isinstance(each, Exception) else (each.value, each.replayed) for each in results]


async def test_equal_keys_collapse_and_completed_ones_replay(once):
    await once.run(effect("old", "old"), key="old")
    work = Work()
    results = await once.run_batch(
        work, [item("a"), item("a"), item("a", 2), item("old"), item(None), item("b")]
    )
    assert summary(results) == [("a", False), ("a", True), KeyReused, ("old", True), InvalidKey, ("b", False)]
    assert work.batches == [["a", "b"]]
    assert await once.run(effect("again"), key="b") == Outcome("b", replayed=True)
    assert await once.effects() == ["a", "b", "old"]


async def test_only_the_item_at_fault_fails(once):
    items = [item(key, context="poison" if key == "c" else None) for key in "abcde"]
    results = await once.run_batch(Work(), items)
    assert summary(results) == [("a", False), ("b", False), ValueError, ("d", False), ("e", False)]
    assert await once.effects() == await once.records() == list("abde")


async def test_a_refused_item_leaves_its_key_to_a_later_copy(once):
    work = Work()
    results = await once.run_batch(work, [item("a", 1, context="refuse"), item("a", 2), item("b")])
    assert summary(results) == [LookupError, ("a", False), ("b", False)]
    assert work.batches[-1] == ["a", "b"]


async def test_unkeyed_items_run_each_time_and_leave_no_record(once):
    results = await once.run_batch(Work(), [Item.unkeyed(scope="alice"), Item.unkeyed(scope="alice")])
    assert summary(results) == [(None, False)] * 2
    assert (await once.effects(), await once.records()) == (["None"] * 2, [])


@pytest.mark.databases("postgres", "mysql")
async def test_a_busy_key_leaves_the_batch(once, database):
    started, finish = threading.Event(), threading.Event()
    holder = asyncio.create_task((await database.process()).run(held("holder", started, finish), key="b"))
    await reached(started)
    assert summary(await once.run_batch(Work(), map(item, "abc"))) == [("a", False), InFlight, ("c", False)]
    finish.set()
    await holder


@pytest.mark.databases("postgres", "mysql")
async def test_a_locked_row_fails_only_the_item_that_needs_it(once, database):
    started, finish = threading.Event(), threading.Event()

    async def lock(sql):
        await sql("UPDATE counters SET amount = 5 WHERE id = 1")
        return await held("holder", started, finish)(sql)

    async def count(sql, items):
        return [await sql(f"UPDATE counters SET amount = amount + 1 WHERE id = {each.key}") for each in items]

    holder = asyncio.create_task(once.run(lock))
    await reached(started)
    first, second = await (await database.process(lock_timeout=0.1)).run_batch(count, [item(1), item(2)])
    finish.set()
    await holder
    assert isinstance(first, Unavailable) and isinstance(second, Outcome)


async def test_batches_are_bounded_and_answered_in_full(once):
    with pytest.raises(InvalidRequest, match="at most 1000"):
        await once.run_batch(Work(), map(item, range(1001)))

    async def forgetful(sql, items):
        await effect("lost")(sql)
        return []

    assert summary(await once.run_batch(forgetful, [item("a")])) == [SetupError]
    assert await once.run_batch(Work(), []) == await once.effects() == []


@pytest.mark.parametrize("seed", range(3))
async def test_a_batch_gives_the_answers_that_its_items_would_get_one_after_another(once, seed):
    async def spend(sql, items):
        ((total,),) = await sql("SELECT amount FROM counters WHERE id = 1")
        results = []
        for each in items:
            if (total + each.payload) % 7 == 0:
                raise ValueError
            refused = (total + each.payload) % 5 == 0
            total += 0 if refused else each.payload
            results.append(LookupError() if refused else total)
        await sql(f"UPDATE counters SET amount = {total} WHERE id = 1")
        return results

    rng, recorded, total = random.Random(seed), {}, 0
    for batch in range(8):
        items = [item(batch * 3 + rng.randrange(8), rng.randrange(1, 4)) for _ in range(rng.randrange(1, 12))]
        expected = []
        for each in items:
            if each.key in recorded:
                payload, value = recorded[each.key]
                expected.append((value, True) if payload == each.payload else KeyReused)
            elif (total + each.payload) % 7 == 0:
                expected.append(ValueError)
            elif (total + each.payload) % 5 == 0:
                expected.append(LookupError)
            else:
                total += each.payload
                recorded[each.key] = (each.payload, total)
                expected.append((total, False))
        assert summary(await once.run_batch(spend, items)) == expected


async def test_waiting_callers_share_commits_and_not_each_others_faults(once):
    work, started, finish = Work(), threading.Event(), threading.Event()

    async def gated(sql, items):
        started.set()
        await sql.until(finish)
        return await work(sql, items)

    batcher = once.once.batcher(once.adapt(gated))
    first = asyncio.create_task(once.call(batcher.run, item("first")))
    await reached(started)
    others = [asyncio.create_task(once.call(batcher.run, item(f"k{n % 20}"))) for n in range(30)]
    while batcher._gatherer._waiting.size < 30:
        await asyncio.sleep(0.005)
    finish.set()
    outcomes = await asyncio.gather(first, *others)
    assert [len(batch) for batch in work.batches] == [1, 20]
    assert sum(outcome.replayed for outcome in outcomes) == 10

    mixed = [item("good"), item("bad", context="poison"), item("no", context="refuse")]
    results = await asyncio.gather(*(once.call(batcher.run, each) for each in mixed), return_exceptions=True)
    assert summary(results) == [("good", False), ValueError, LookupError]
    assert len(await once.effects()) == 22


@pytest.mark.databases("postgres", "mysql")
async def test_a_batchers_caller_waits_for_a_busy_key_outside_the_batch(once, database):
    started, finish = threading.Event(), threading.Event()
    holder = asyncio.create_task(once.run(held("holder", started, finish)))
    await reached(started)
    other = await database.process(wait=30)
    batcher = other.once.batcher(other.adapt(Work()))
    waiter = asyncio.create_task(other.call(batcher.run, item("k")))
    await other.call(batcher.run, item("free"))
    finish.set()
    waited, first = await waiter, await holder
    # Under serializable isolation the holder may have to start again, and lose the key to the waiter.
    assert waited.value == first.value and waited.replayed is not first.replayed
    assert waited.replayed or "index" in database.driver
