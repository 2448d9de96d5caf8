import asyncio
import threading
from contextlib import suppress

import psycopg
import pytest

from onceward import InFlight, Item, Outcome, OutcomeUnknown, SetupError, Unavailable
from tests.library.drivers import effect, reached
from tests.library.test_run import held

servers = pytest.mark.databases("postgres", "mysql")
postgres = pytest.mark.databases("postgres")


@servers
@pytest.mark.parametrize("committed", [False, True])
async def test_after_an_unknown_commit_the_retry_finds_out(once, database, proxy, committed):
    wire = proxy(database.url)
    remote = await database.process(wire.url, wait=30)

    async def work(sql):
        (wire.cut_after if committed else wire.cut_before)(b"COMMIT")
        return await effect("first")(sql)

    with pytest.raises(OutcomeUnknown) as unknown:
        await remote.run(work)
    assert unknown.value.key == "k"
    assert (await remote.run(effect("second"))).replayed is committed
    assert await once.effects() == ["first" if committed else "second"]


@servers
async def test_a_connection_lost_before_the_commit_has_committed_nothing(once, database, proxy):
    wire = proxy(database.url)
    remote = await database.process(wire.url, wait=30)

    async def work(sql):
        await effect("lost")(sql)
        wire.cut()
        await effect("lost")(sql)

    with pytest.raises(Unavailable):
        await remote.run(work)
    wire.cut()
    await remote.run(effect("kept"))
    assert await once.effects() == ["kept"]


@postgres
async def test_a_reset_that_psycopg_leaves_open_is_a_lost_connection(once):
    async def work(sql):
        await effect("lost")(sql)
        # A real reset shows so only if it arrives between two of the client's system calls.
        raise psycopg.OperationalError("connection socket closed")

    with pytest.raises(Unavailable):
        await once.run(work)
    await once.run(effect("kept"))
    assert await once.effects() == ["kept"]


@servers
async def test_an_unreachable_database_is_unavailable_until_it_returns(database, proxy):
    wire = proxy(database.url)
    remote = await database.process(wire.url, pool_size=1)
    await remote.run(effect("first"))
    wire.stop()
    with pytest.raises(Unavailable):
        await remote.run(effect("second"), key="second")
    wire.start()
    for _ in range(10):  # a pool may be backing off
        if await asyncio.gather(remote.run(effect("first")), return_exceptions=True) == [
            Outcome("done", True)
        ]:
            return
    pytest.fail("never reconnected")


@pytest.mark.parametrize("same_process", [False, True])
async def test_a_silent_holder_loses_its_claim_and_commits_nothing(database, same_process):
    hasty = await database.process(claim_timeout=1)
    started, finish = threading.Event(), threading.Event()
    silent = asyncio.create_task(hasty.run(held("silent", started, finish)))
    await reached(started)
    retrying = hasty if same_process else await database.process(lock_timeout=30)
    for _ in range(300):
        with suppress(InFlight):
            assert not (await retrying.run(effect("second"), wait=0.1)).replayed
            break
    finish.set()
    (late,) = await asyncio.gather(silent, return_exceptions=True)
    assert isinstance(late, Unavailable | OutcomeUnknown)  # a record that goes with COMMIT cannot tell
    assert await hasty.effects() == ["second"]


async def test_an_effect_does_not_outlive_a_record_that_is_refused(database):
    once = await database.process(max_attempts=2)
    await once.run(effect("first"), key="first")

    async def take_the_key(sql):
        await effect("apart")(sql)
        await sql("UPDATE onceward_records SET idempotency_key = 'k'")

    with pytest.raises(Unavailable, match="conflicting"):
        await once.run(take_the_key)
    assert (await once.effects(), await once.records()) == (["first"], ["first"])


@postgres
async def test_a_deferred_constraint_fails_before_any_success(once):
    await once.sql("CREATE TABLE seats (seat integer UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    with pytest.raises(Exception, match="seats_seat_key"):
        await once.run(lambda sql: sql("INSERT INTO seats VALUES (1), (1)"))
    assert await once.records() == await once.sql("SELECT * FROM seats") == []


@postgres
async def test_a_swallowed_database_error_is_not_a_success(once):
    async def swallow(sql):
        await effect("lost")(sql)
        with pytest.raises(Exception, match="zero"):
            await sql("SELECT 1 / 0")

    with pytest.raises(SetupError, match="caught a database error"):
        await once.run(swallow)
    with pytest.raises(SetupError, match="caught a database error"):
        await once.atomic(once.adapt(swallow))
    assert await once.records() == []


@servers
async def test_contended_serializable_work_all_commits(database):
    async def increment(sql):
        ((amount,),) = await sql("SELECT amount FROM counters WHERE id = 1 FOR UPDATE")
        await sql(f"UPDATE counters SET amount = {amount + 1} WHERE id = 1")
        return amount

    processes = [await database.process(isolation="serializable") for _ in range(2)]
    outcomes = await asyncio.gather(*(processes[n % 2].run(increment, key=n) for n in range(40)))
    assert sorted(outcome.value for outcome in outcomes) == list(range(40))


@servers
async def test_a_deadlock_runs_the_whole_transaction_again(once):
    locked = {1: threading.Event(), 2: threading.Event()}

    def crossing(first, second):
        async def work(sql):
            await sql(f"UPDATE counters SET amount = amount + 1 WHERE id = {first}")
            locked[first].set()
            await sql.until(locked[second])
            await sql(f"UPDATE counters SET amount = amount + 1 WHERE id = {second}")

        return once.run(work, key=first)

    await asyncio.gather(crossing(1, 2), crossing(2, 1))
    assert await once.sql("SELECT amount FROM counters") == [(2,), (2,)]


@postgres
async def test_conflicts_are_retried_a_bounded_number_of_times(database):
    runs = []

    async def conflict(sql):
        runs.append(1)
        await sql("DO $$ BEGIN RAISE serialization_failure; END $$")

    with pytest.raises(Unavailable, match="conflicting"):
        await (await database.process(max_attempts=4)).run(conflict)
    assert len(runs) == 4


@postgres
@pytest.mark.parametrize(
    ("ending", "batch"),
    [("writes", False), ("writes", True), ("refuses", False), ("refuses", True), ("cannot commit", False)],
)
async def test_a_snapshot_that_missed_the_record_still_ends_in_a_replay(once, database, ending, batch):
    """The lock on the turnstile holds the second attempt between its snapshot and its claim."""
    if "index" in database.driver:
        await once.run(effect("first", "first"))  # that claim waits on the index, and has no such gap
        first = asyncio.sleep(0)
    else:
        started, finish = threading.Event(), threading.Event()

        async def block_turnstile(sql):
            await sql("LOCK TABLE onceward_turnstile")
            return await held("first", started, finish)(sql)

        first = asyncio.create_task(once.run(block_turnstile))
        await reached(started)

    async def late(sql, items=None):
        if ending == "refuses":
            raise ValueError("insufficient funds")
        if ending == "cannot commit":
            with suppress(Exception):
                await sql("SELECT 1 / 0")
            return None
        return [await effect("second")(sql)]

    strict = await database.process(isolation="serializable", lock_timeout=30)
    second = asyncio.create_task(
        strict.run_batch(late, [Item(scope="alice", operation="pay", key="k")]) if batch else strict.run(late)
    )
    if "index" not in database.driver:
        while not await once.sql("SELECT 1 FROM pg_locks WHERE NOT granted"):
            await asyncio.sleep(0.005)
        finish.set()
    await first
    outcome = (await second)[0] if batch else await second
    # A commit frees the turnstile just before the key, and a batch does not wait.
    assert outcome == Outcome("first", True) or (batch and isinstance(outcome, InFlight))
    assert await once.effects() == ["first"]


async def test_cancelled_callers_give_back_their_connections_and_keys(database):
    small = await database.process(pool_size=3, wait=30)
    started = threading.Event()

    async def slow(sql):
        await effect("cancelled")(sql)
        started.set()
        if small.sync:
            raise KeyboardInterrupt
        await (sql("SELECT pg_sleep(60)") if database.postgres else sql.sleep(60))

    def interrupted(key):
        with pytest.raises(KeyboardInterrupt):
            small.once.run(small.adapt(slow), scope="alice", operation="pay", key=key)

    if small.sync:
        await asyncio.gather(*(small.call(interrupted, key) for key in range(50)))
    else:
        tasks = [asyncio.create_task(small.run(slow, key=key)) for key in range(50)]
        await reached(started)
        for _ in range(2):  # the second cancellation lands in the clean-up
            for task in tasks:
                task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait(tasks)
    await asyncio.gather(*(small.run(effect("retried"), key=key) for key in range(50)))
    assert await small.effects() == ["retried"] * 50


async def test_missing_tables_are_named(empty_database):
    with pytest.raises(SetupError, match="migrate"):
        await (await empty_database.process()).run(effect("no"))
