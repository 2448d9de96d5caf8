import asyncio
import threading
from datetime import date
from decimal import Decimal
from uuid import UUID

import pytest

from onceward import (
    Answer,
    InFlight,
    InvalidKey,
    KeyReused,
    Outcome,
    ResultNotStorable,
    SetupError,
    Unavailable,
)
from tests.library.drivers import done, effect, reached


def held(name, started, finish, error=None):
    async def work(sql):
        await effect(name)(sql)
        started.set()
        await sql.until(finish)
        if error:
            raise error
        return name

    return work


async def test_a_retry_gets_the_first_result(once, database):
    assert await once.run(effect("first", 1)) == Outcome(1, replayed=False)
    assert await once.run(effect("second", 2)) == Outcome(1, replayed=True)
    assert await (await database.process()).run(effect("third", 3)) == Outcome(1, replayed=True)
    assert await once.effects() == ["first"]


async def test_a_key_with_another_payload_is_refused_and_the_original_still_replays(once):
    await once.run(effect("ten"), payload={"amount": 10, "to": {"bank": 1, "account": 2}})
    with pytest.raises(KeyReused):
        await once.run(effect("more"), payload={"amount": 99, "to": {"bank": 1, "account": 2}})
    assert (await once.run(effect("again"), payload={"to": {"account": 2, "bank": 1}, "amount": 10})).replayed
    assert await once.effects() == ["ten"]


async def test_scopes_operations_and_spellings_are_separate(once):
    keys = [
        "k",
        "K",
        "k ",
        "it's",
        "back\\slash",
        "100%s",
        ":key",
        "ключ",
        "'; DROP TABLE effects; --",
        "𝄞" * 255,
    ]
    runs = [{"key": key} for key in keys] + [{"scope": "bob"}, {"scope": "Alice"}, {"operation": "refund"}]
    runs.append({"key": "𝄞" * 255, "scope": "𝄢" * 255, "operation": "𝄡" * 128})
    for replayed in (False, True):
        for number, options in enumerate(runs):
            assert await once.run(effect(number, number), **options) == Outcome(number, replayed)
    assert len(await once.effects()) == len(runs)


async def test_the_first_call_returns_what_a_replay_would(once):
    typed = {"id": UUID(int=7), "day": date(2027, 1, 3), "amount": Decimal("10.50"), "pair": (1, b"\0")}
    for key, value in enumerate([typed, None, Answer(201, [("location", "/a")], b"\n\xff\n")]):
        first = await once.run(effect(key, value), key=key, payload=typed)
        second = await once.run(effect(key, value), key=key, payload=typed)
        assert first.value == second.value == value
    assert await once.effects() == ["0", "1", "2"]


async def test_work_that_raises_leaves_nothing_and_frees_the_key(once):
    async def fail(sql):
        await effect("lost")(sql)
        raise ValueError("no")

    with pytest.raises(ValueError, match="no"):
        await once.run(fail)
    assert not (await once.run(effect("kept"), payload="anything else")).replayed
    assert await once.effects() == ["kept"]


@pytest.mark.parametrize("value", [object(), "x" * (1 << 20)], ids=["unknown type", "too large"])
async def test_a_result_that_cannot_be_recorded_has_no_effect(once, value):
    with pytest.raises(ResultNotStorable):
        await once.run(effect("lost", value))
    assert await once.effects() == await once.records() == []


async def test_bad_names_are_refused_before_any_work(once):
    for key in (None, "", "x" * 256, "a\0b", 1.5):
        with pytest.raises(InvalidKey):
            await once.run(effect("no"), key=key)
    for scope in (None, "", " ", object()):
        with pytest.raises(SetupError, match="scope"):
            await once.run(effect("no"), scope=scope)
    assert await once.effects() == []


async def test_racing_copies_over_two_processes_have_one_effect(database):
    processes = [await database.process(wait=30, lock_timeout=30) for _ in range(2)]

    async def slow(sql):
        await sql.sleep(0.05)
        return await effect("once")(sql)

    outcomes = await asyncio.gather(*(processes[number % 2].run(slow) for number in range(30)))
    assert sorted(outcome.replayed for outcome in outcomes) == [False] + [True] * 29
    assert await processes[0].effects() == ["once"]


async def test_a_key_in_flight_is_refused_after_the_wait(once, database):
    started, finish = threading.Event(), threading.Event()
    first = asyncio.create_task(once.run(held("first", started, finish)))
    await reached(started)
    with pytest.raises(InFlight):
        await once.run(effect("here"), wait=0.05)
    assert (await once.look_up(scope="alice", operation="pay", key="k")).state == "in-flight"
    # SQLite's lock says nothing about which key its holder has.
    with pytest.raises(Unavailable if database.sqlite else InFlight):
        await (await database.process(lock_timeout=0.1)).run(effect("elsewhere"), wait=0.05)
    finish.set()
    await first
    assert await once.effects() == ["first"]


@pytest.mark.databases("postgres", "mysql")
async def test_waiting_for_a_key_ties_up_no_connection(once, database):
    started, finish = threading.Event(), threading.Event()
    first = asyncio.create_task(once.run(held("first", started, finish)))
    await reached(started)
    small = await database.process(pool_size=1, wait=60)
    waiters = [asyncio.create_task(small.run(effect("copy"))) for _ in range(20)]
    await asyncio.sleep(0.05)
    await small.run(effect("other"), key="other")
    assert not any(waiter.done() for waiter in waiters)
    finish.set()
    outcomes = await asyncio.gather(first, *waiters)
    assert len({each.value for each in outcomes}) == sum(not each.replayed for each in outcomes) == 1
    # Under serializable isolation the holder may have to start again, and lose the key to a waiter.
    assert not outcomes[0].replayed or "index" in database.driver


async def test_a_waiter_runs_when_the_holder_rolls_back(once, database):
    started, finish = threading.Event(), threading.Event()
    first = asyncio.create_task(once.run(held("first", started, finish, ValueError())))
    await reached(started)
    waiters = [once.run(effect("second"), wait=30), (await database.process(wait=30)).run(effect("second"))]
    waiting = asyncio.gather(*waiters)
    finish.set()
    assert sorted(outcome.replayed for outcome in await waiting) == [False, True]
    (late,) = await asyncio.gather(first, return_exceptions=True)
    # A waiter may complete the key before the holder's last look at it.
    assert isinstance(late, ValueError) or late == Outcome("done", replayed=True)
    assert await once.effects() == ["second"]


async def test_concurrent_replays_are_never_in_flight(once, database):
    await once.run(effect("first"))
    processes = [once, await database.process()]
    outcomes = await asyncio.gather(*(processes[n % 2].run(effect("again"), wait=0) for n in range(30)))
    assert all(outcome.replayed for outcome in outcomes)


async def test_many_callers_share_a_small_pool(database):
    small = await database.process(pool_size=2)
    await asyncio.gather(*(small.run(effect("each"), key=number) for number in range(100)))
    assert await small.effects() == ["each"] * 100


async def test_callers_past_the_queue_are_refused_at_once(database):
    small = await database.process(pool_size=1, max_queue=3)
    started, finish = threading.Event(), threading.Event()
    first = asyncio.create_task(small.run(held("first", started, finish)))
    await reached(started)
    flood = [asyncio.create_task(small.run(effect("flood"), key=f"f{number}")) for number in range(10)]
    while sum(task.done() for task in flood) < 7:
        await asyncio.sleep(0.005)
    other = asyncio.create_task(small.run(effect("other"), scope="bob"))
    while sum(task.done() for task in flood) < 8:
        await asyncio.sleep(0.005)
    finish.set()
    results = await asyncio.gather(first, other, *flood, return_exceptions=True)
    assert sum(isinstance(result, Unavailable) for result in results) == 8
    assert await small.effects() == ["first", "flood", "flood", "other"]


async def test_an_expired_key_runs_afresh(once):
    await once.run(effect("first"), retention=0.001)
    await asyncio.sleep(0.01)
    assert not (await once.run(effect("second"), payload="another")).replayed
    assert (await once.run(effect("third"), payload="another")).replayed
    assert await once.effects() == ["first", "second"]


async def test_look_up_describes_the_callers_own_key(once):
    await once.run(effect("first", [1]), retention=3600)
    info = await once.look_up(scope="alice", operation="pay", key="k")
    assert (info.state, info.value) == ("completed", [1])
    assert (info.expires_at - info.completed_at).total_seconds() == 3600
    assert await once.look_up(scope="bob", operation="pay", key="k") is None


async def test_hooks_run_once_and_only_after_the_commit(once):
    calls = []

    def with_hooks(error):
        async def work(sql):
            once.once.on_commit(lambda: 1 / 0)
            once.once.on_commit(lambda: calls.append(error))
            assert not calls
            if error:
                raise error

        return work

    with pytest.raises(ValueError):
        await once.run(with_hooks(ValueError()))
    await once.run(with_hooks(None))
    await once.run(with_hooks(None))
    assert calls == [None]


async def test_a_run_inside_a_run_commits_with_it(once):
    def outer(error):
        async def work(sql):
            for _ in range(2):
                inner = once.adapt(effect("inner"))
                await done(once.once.run(inner, scope="alice", operation="notify", key="inner"))
            if error:
                raise error

        return work

    with pytest.raises(ValueError):
        await once.run(outer(ValueError()))
    assert await once.effects() == await once.records() == []
    await once.run(outer(None))
    assert (await once.effects(), await once.records()) == (["inner"], ["inner", "k"])


async def test_work_cannot_end_the_transaction_in_silence(once):
    async def roll_back(sql):
        await effect("lost")(sql)
        await sql("ROLLBACK")

    with pytest.raises(SetupError, match="ended"):
        await once.run(roll_back)
    assert await once.effects() == await once.records() == []


@pytest.mark.databases("sqlite")
async def test_nothing_commits_after_sqlite_rolls_back_by_itself(once):
    async def carry_on(sql):
        with pytest.raises(Exception, match="UNIQUE"):
            await sql("INSERT OR ROLLBACK INTO counters VALUES (1, 0)")
        await effect("apart")(sql)

    with pytest.raises(SetupError):
        await once.run(carry_on)
    assert await once.effects() == await once.records() == []


async def test_the_drivers_own_commit_does_not_separate_effect_from_key(once):
    async def commit(sql):
        await effect("early")(sql)
        if hasattr(sql.conn, "commit"):
            await done(sql.conn.commit())
        else:
            async with sql.conn.transaction():
                await effect("nested")(sql)
        raise ValueError

    with pytest.raises(Exception, match=r"^$|ended|forbidden"):
        await once.run(commit)
    assert await once.effects() == []


async def test_there_is_no_transaction_outside_protected_work(once):
    with pytest.raises(SetupError, match="not inside"):
        once.once.transaction()
