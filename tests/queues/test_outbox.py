"""What is emitted, and what operators can do with it, on every driver."""

import asyncio
import dataclasses
import threading
from datetime import date
from decimal import Decimal

import pytest

from onceward import (
    InFlight,
    InvalidRequest,
    OutboxStats,
    SendFailed,
    SetupError,
    UnknownEvent,
    UnsafeResend,
)
from tests.library.drivers import done, effect
from tests.queues.outboxes import Outbox, eventually

pytestmark = pytest.mark.anyio


@pytest.fixture
def outbox(once):
    return Outbox(once)


def refuse_for_good(event):
    return SendFailed("No such customer.", final=True)


async def test_an_event_commits_with_its_effect_and_a_replay_adds_none(once, outbox):
    async def work(sql):
        await effect("paid")(sql)
        return await done(outbox.outbox.emit("order.paid", {"id": 1}))

    async def failing(sql):
        await work(sql)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await once.run(failing)
    assert await outbox.events() == []
    first, second = await once.run(work), await once.run(work)
    receiver = outbox.receiver()
    assert (await outbox.drain(receiver), await outbox.drain(receiver)) == (1, 0)
    (event,) = receiver.accepted
    assert (event.id, event.type, event.data, event.attempt) == (first.value, "order.paid", {"id": 1}, 1)
    assert (second.value, await once.effects()) == (first.value, ["paid"])


async def test_data_and_names_arrive_as_they_were_given(outbox):
    @dataclasses.dataclass
    class Bill:
        total: Decimal
        due: date

    text = "'; --%s :name \\ \N{GRINNING FACE}"
    data = [Bill(Decimal("0.10"), date(2030, 1, 2)), text + "\0", None, 2**70, "x" * 900_000, "y" * 900_000]
    await outbox.commit(*data, stream=text, destination=text)
    receiver = outbox.receiver()
    assert await outbox.drain(receiver) == 0
    assert await outbox.drain(receiver, destination=text + " ") == 0
    await outbox.drain(receiver, destination=text)
    assert receiver.data == [{"total": "0.10", "due": "2030-01-02"}, *data[1:]]
    assert {event.stream for event in receiver.accepted} == {text}


async def test_what_cannot_be_emitted_is_refused_with_its_cause(outbox):
    with pytest.raises(SetupError, match="no transaction to join"):
        await outbox.emit("made")
    cycle = []
    cycle.append(cycle)
    for data, options, cause in [
        (object(), {}, "type object"),
        (cycle, {}, "must be JSON"),
        ({"total": float("nan")}, {}, "not a finite number"),
        ("x" * (1 << 20), {}, "is over 1048576 bytes"),
        (1, {"stream": ""}, "The stream"),
        (1, {"destination": "a\n"}, "The destination"),
    ]:
        with pytest.raises(SetupError, match=cause):
            await outbox.commit("fine", data, **options)
    assert await outbox.events() == []


async def test_a_parked_event_is_visible_and_can_be_resent_under_its_id(outbox):
    parked, _ = await outbox.commit("bad", "good")
    receiver = outbox.receiver(lambda event: event.data == "bad" and refuse_for_good(event))
    await outbox.drain(receiver)
    (listed,) = await outbox.events(state="parked")
    assert (listed.id, listed.attempts, listed.last_error) == (parked, 1, "No such customer.")
    assert (await outbox.look_up(f" {parked.upper()}\r\n")).body == b'"bad"'
    assert await outbox.stats() == OutboxStats(backlog=0, lag_s=0, parked=1)
    await outbox.resend(parked)
    stats = await outbox.stats()
    assert (stats.backlog, stats.lag_s > 0, stats.parked) == (1, True, 0)
    await outbox.drain(receiver := outbox.receiver())
    assert [(event.id, event.attempt) for event in receiver.accepted] == [(parked, 2)]


async def test_a_resend_that_the_receiver_may_take_for_new_needs_force(once, outbox):
    ids = await outbox.commit("bad", "good")
    receiver = outbox.receiver(lambda event: event.data == "bad" and refuse_for_good(event))
    await outbox.drain(receiver, receiver_retention=3600)
    await once.sql("UPDATE onceward_outbox SET safe_until_ms = safe_until_ms - 3601000")
    for id in ids:
        with pytest.raises(UnsafeResend):
            await outbox.resend(id)
    assert await outbox.states() == ["parked", "sent"]
    for id in ids:
        await outbox.resend(id, force=True)
    await outbox.drain(receiver := outbox.receiver())
    assert sorted(event.id for event in receiver.accepted) == sorted(ids)


async def test_an_event_being_sent_is_not_resent_beside_itself(outbox):
    (id,) = await outbox.commit(1)
    release = threading.Event()
    async with outbox.running(receiver := outbox.receiver(lambda event: release), timeout=100):
        await eventually(lambda: receiver.attempts)
        with pytest.raises(InFlight):
            await outbox.resend(id)
        release.set()
    with pytest.raises(InvalidRequest, match="too late"):
        await outbox.discard(id)
    for change in (outbox.resend, outbox.discard):
        with pytest.raises(UnknownEvent):
            await change("evt_0")


async def test_only_sent_and_discarded_events_are_purged(database):
    outbox = Outbox(await database.process(retention=0.001))
    await outbox.commit("bad", "behind", stream="s")
    await outbox.commit(*range(1200))
    _, discarded = await outbox.commit("waiting", "unwanted", destination="elsewhere")
    await outbox.discard(discarded)
    await outbox.drain(outbox.receiver(lambda event: event.data == "bad" and refuse_for_good(event)))
    assert len(await outbox.states()) < 1000, "the relay purges as it goes"
    await asyncio.sleep(0.01)
    await asyncio.gather(outbox.purge(), outbox.purge())
    await outbox.purge()
    assert await outbox.states() == ["parked", "held", "pending"]


async def test_lists_come_in_pages_and_take_filters(outbox):
    ids = await outbox.commit(*range(5), stream=7) + await outbox.commit(5, destination="mail")
    _, second = await outbox.events(limit=2)
    assert [event.id for event in await outbox.events(after=second, limit=2)] == ids[2:4]
    assert [event.id for event in await outbox.events(stream=7, state="pending")] == ids[:5]
    assert [event.id for event in await outbox.events(destination="mail")] == ids[5:]
    with pytest.raises(InvalidRequest, match="must be one of"):
        await outbox.events(state="lost")
