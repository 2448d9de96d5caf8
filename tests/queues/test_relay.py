"""Delivery, order and leases, on every driver."""

import asyncio
import contextlib
import random
import threading
from collections import Counter

import pytest

from onceward import SendFailed, SetupError
from tests.library.drivers import done, reached
from tests.queues.outboxes import Outbox, eventually

pytestmark = pytest.mark.anyio


@pytest.fixture
def outbox(once):
    return Outbox(once)


@pytest.fixture
async def other(database):
    return Outbox(await database.process())


@pytest.mark.databases("postgres", "mysql")
@pytest.mark.parametrize("stream", [None, "s"])
async def test_a_row_that_commits_late_is_not_skipped(outbox, other, stream):
    emitted, finish = threading.Event(), threading.Event()

    async def slow(sql):
        await done(other.outbox.emit("made", "first", stream=stream))
        emitted.set()
        await sql.until(finish)

    late = asyncio.create_task(other.inside(slow))
    await reached(emitted)
    await outbox.commit("second", stream=stream)
    async with outbox.running(receiver := outbox.receiver()):
        await outbox.until_states("sent")
        finish.set()
        await late
        await outbox.until_states("sent", "sent")
    assert receiver.data == ["second", "first"]


async def test_several_relays_keep_each_stream_in_order_through_failures(database, outbox):
    chance, streams, length = random.Random(1), 6, 12
    flaky = {(stream, n) for stream in range(streams) for n in range(length) if chance.random() < 0.1}

    def refuses(event):
        return event.attempt == 1 and event.stream and tuple(event.data) in flaky and OSError()

    receiver = outbox.receiver(refuses)

    async def produce(stream):
        for n in range(0, length, 3):
            await outbox.commit(*([stream, n + k] for k in range(3)), stream=stream)

    async with contextlib.AsyncExitStack() as stack:
        for _ in range(3):
            relaying = Outbox(await database.process(pool_size=1))
            await stack.enter_async_context(relaying.running(receiver, concurrency=2, lease=100))
        await asyncio.gather(outbox.commit(*range(200)), *map(produce, range(streams)))
        await outbox.until_empty()
    assert Counter(Counter(event.id for event in receiver.accepted).values()) == {1: 200 + streams * length}
    for stream in range(streams):
        expected = [n for n in range(length) for _ in range(1 + ((stream, n) in flaky))]
        assert [event.data[1] for event in receiver.attempts if event.stream == str(stream)] == expected


@pytest.mark.parametrize("remedy", ["resend", "discard"])
async def test_a_parked_event_holds_its_own_stream_and_no_other(outbox, remedy):
    head, *_ = await outbox.commit(*range(40), stream="stuck")
    await outbox.commit("free", stream="other")
    receiver = outbox.receiver(lambda event: event.data == 0 and SendFailed("No.", final=True))
    await outbox.drain(receiver, concurrency=1)
    assert await outbox.states() == ["parked", *["held"] * 39, "sent"]
    await getattr(outbox, remedy)(head)
    await outbox.drain(receiver := outbox.receiver())
    assert receiver.data == list(range(remedy == "discard", 40))


@pytest.mark.databases("postgres", "mysql")
async def test_an_event_is_not_left_waiting_for_one_that_was_just_leaving(outbox, other):
    head, _ = await outbox.commit("leaving", "next", stream="s")
    discarded, finish = threading.Event(), threading.Event()

    async def slow(sql):
        await done(other.outbox.discard(head))
        discarded.set()
        await sql.until(finish)

    leaving = asyncio.create_task(other.inside(slow))
    await reached(discarded)
    receiver = outbox.receiver()
    assert await outbox.drain(receiver) == 0
    finish.set()
    await leaving
    await outbox.drain(receiver)
    assert receiver.data == ["next"]


async def test_an_event_that_keeps_failing_is_parked_without_the_errors_text(outbox, caplog):
    (id,) = await outbox.commit(1)
    async with outbox.running(receiver := outbox.receiver(lambda event: OSError("hunter2")), give_up_after=1):
        await outbox.until_states("parked")
    assert {(event.id, event.body) for event in receiver.attempts} == {(id, b"1")}
    assert [event.attempt for event in receiver.attempts] == list(range(1, len(receiver.attempts) + 1))
    assert (await outbox.look_up(id)).last_error == "OSError"
    assert "Parked 1" in caplog.text
    assert "hunter2" not in caplog.text


async def test_a_relay_that_was_down_for_long_does_not_repeat_what_may_be_forgotten(once, outbox):
    tried, _ = await outbox.commit("tried", "never tried", stream="s")
    await outbox.drain(outbox.receiver(lambda event: SendFailed("Later.", retry_after=500)))
    await once.sql(f"UPDATE onceward_outbox SET due_at_ms = 0, safe_until_ms = 0 WHERE event_id = '{tried}'")
    await outbox.drain(receiver := outbox.receiver())
    assert (receiver.attempts, await outbox.states()) == ([], ["parked", "held"])
    assert "forgotten" in (await outbox.look_up(tried)).last_error


async def test_a_send_that_hangs_times_out_and_holds_up_no_other(outbox):
    never = threading.Event()
    receiver = outbox.receiver(lambda event: event.data == "slow" and event.attempt == 1 and never)
    slow, _ = await outbox.commit("slow", "quick")
    try:
        async with outbox.running(receiver, timeout=1):
            await outbox.until_states("sent", "sent")
        assert (await outbox.look_up(slow)).last_error == "No answer within 1 s."
        assert receiver.data == ["quick", "slow"]
    finally:
        never.set()


async def test_a_lease_is_renewed_while_its_send_lasts(outbox):
    release = threading.Event()
    (id,) = await outbox.commit(1)
    async with outbox.running(receiver := outbox.receiver(lambda event: release), lease=2, timeout=100):
        await eventually(lambda: receiver.attempts)
        first = (await outbox.look_up(id)).due_at

        async def renewed():
            return (await outbox.look_up(id)).due_at > first

        await eventually(renewed)
        release.set()
    assert (len(receiver.attempts), await outbox.states()) == (1, ["sent"])


async def test_a_relay_that_lost_its_lease_cannot_undo_anothers_success(once, outbox, other):
    release = threading.Event()
    waiting = outbox.receiver(lambda event: release)

    async def fail_late(event):
        await waiting(event)
        raise SendFailed("Too late.", final=True)

    await outbox.commit(1)
    async with outbox.running(fail_late, lease=400, poll=100, timeout=100):
        await eventually(lambda: waiting.attempts)
        await once.sql("UPDATE onceward_outbox SET due_at_ms = 0")
        assert await other.drain(other.receiver()) == 1
        release.set()
    assert await outbox.states() == ["sent"]


async def test_a_relay_holds_a_bounded_share_and_gives_it_back_when_stopped(once, outbox):
    async def leased():
        return (await once.sql("SELECT COUNT(*) FROM onceward_outbox WHERE holder IS NOT NULL"))[0][0]

    release = threading.Event()
    await outbox.commit(*range(100))
    receiver = outbox.receiver(lambda event: release)
    async with outbox.running(receiver, concurrency=2, timeout=100, lease=100) as relay:
        await eventually(lambda: len(receiver.attempts) == 2)
        assert await leased() == 32
        relay.stop()

        async def only_those_under_way():
            return await leased() == 2

        await eventually(only_those_under_way)
        release.set()
    unsent = await outbox.events(state="pending")
    assert (len(unsent), {(event.attempts, event.safe_until) for event in unsent}) == (98, {(0, None)})


async def test_a_commit_wakes_a_relay_of_the_same_process(outbox):
    await outbox.commit(1)
    async with outbox.running(outbox.receiver(), poll=1000):
        await outbox.until_states("sent")
        await asyncio.sleep(0.1)
        await outbox.commit(2)
        await outbox.until_states("sent", "sent")


@pytest.mark.databases("postgres", "mysql")
async def test_events_flow_again_after_the_database_was_away(database, outbox, proxy):
    path = proxy(database.url)
    cut_off = Outbox(await database.process(path.url))
    async with cut_off.running(receiver := outbox.receiver(), lease=1):
        await outbox.commit(1)
        await outbox.until_states("sent")
        path.stop()
        await outbox.commit(2)
        await asyncio.sleep(0.3)
        path.start()
        await outbox.until_states("sent", "sent")
    assert set(receiver.data) == {1, 2}


@pytest.mark.databases("sqlite")
async def test_large_events_are_held_within_a_budget_of_bytes(once, outbox):
    await outbox.commit(*["x" * 1_000_000] * 30)
    release = threading.Event()
    async with outbox.running(receiver := outbox.receiver(lambda event: release), timeout=100, lease=100):
        await eventually(lambda: receiver.attempts)
        assert await once.sql("SELECT COUNT(holder) FROM onceward_outbox") == [(17,)]
        release.set()
        await outbox.until_empty()
    assert {len(event.body) for event in receiver.accepted} == {1_000_002}


@pytest.mark.databases("sqlite")
async def test_a_relay_that_is_set_up_wrongly_says_so(outbox):
    with pytest.raises(SetupError, match="Unknown option retries"):
        outbox.relay(print, retries=3)
    with pytest.raises(SetupError, match="shorter than receiver_retention"):
        outbox.relay(print, receiver_retention=60, give_up_after=60)
    with pytest.raises(SetupError, match="inside protected work"):
        await outbox.inside(lambda sql: done(outbox.relay(print).drain()))
    if outbox.process.sync:
        await outbox.commit(1)
        with pytest.raises(SetupError, match="async function"):
            await outbox.process.call(outbox.outbox.relay(outbox.receiver()).drain)
        assert await outbox.states() == ["pending"]
