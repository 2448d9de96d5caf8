"""Consumers, singly and in batches, on every driver."""

import asyncio
import uuid
from datetime import timedelta

import pytest

from onceward import InFlight, InvalidMessage, Message, Outcome, ResultErased, SetupError
from tests.library.drivers import done, effect

pytestmark = pytest.mark.anyio

WEEK = timedelta(days=7)


class Consumer:
    """Writes each payload as an effect, and fails on the payload "poison" after writing it."""

    def __init__(self, process, name="billing", *, batch=False, retention=WEEK, then=None):
        self.process, self.calls = process, []

        async def one(sql, message):
            await effect(message.payload if isinstance(message.payload, str) else "other")(sql)
            if message.payload == "poison":
                raise ZeroDivisionError
            return await then(message) if then else name

        async def many(sql, messages):
            self.calls.append(len(messages))
            return [await one(sql, message) for message in messages]

        make = process.once.consumer(name, retention=retention, batch=batch)
        self.consumer = make(process.adapt(many if batch else one))

    async def handle(self, *fields, **named):
        return await self.process.call(self.consumer.handle, Message(*fields, **named))

    async def handle_batch(self, *pairs):
        return await self.process.call(self.consumer.handle_batch, [Message(*pair) for pair in pairs])


both_kinds = pytest.mark.parametrize("batch", [False, True])


@both_kinds
async def test_duplicates_are_answered_and_take_no_effect(once, batch):
    billing = Consumer(once, batch=batch)
    assert [(await billing.handle(id, id)).replayed for id in "AAB"] == [False, True, False]
    results = await billing.handle_batch(*((id, id) for id in "CCDA"))
    assert results == [Outcome("billing", replayed) for replayed in (False, True, False, True)]
    assert await once.effects() == list("ABCD")


async def test_each_consumer_and_each_scope_has_its_own_record(once):
    for _ in range(2):
        await Consumer(once, "billing").handle("A", "billed")
        await Consumer(once, "mail").handle("A", "mailed")
        await Consumer(once, "mail").handle("A", "theirs", scope="partner")
    assert await once.effects() == ["billed", "mailed", "theirs"]


@both_kinds
async def test_a_bad_message_fails_alone_with_its_cause(once, batch):
    billing = Consumer(once, batch=batch)
    await billing.handle("A", "A")
    bad = [(None, "x"), (" ", "x"), (b"\xff", "x"), ("x" * 256, "x"), ("A", "changed")]
    causes = ["has no id", "has no id", "printable", "printable", "another payload"]
    first, *refused, poison, last = await billing.handle_batch(("B", "B"), *bad, ("P", "poison"), ("C", "C"))
    assert (first.replayed, type(poison), last.replayed) == (False, ZeroDivisionError, False)
    for message, cause, error in zip(bad, causes, refused, strict=True):
        assert isinstance(error, InvalidMessage)
        assert cause in str(error)
        with pytest.raises(InvalidMessage, match=cause):
            await billing.handle(*message)
    with pytest.raises(ZeroDivisionError):
        await billing.handle("P", "poison")
    assert await once.effects() == list("ABC")


async def test_concurrent_messages_share_commits_across_two_processes(database, once):
    consumers = [Consumer(once, batch=True), Consumer(await database.process(), batch=True)]

    async def deliver(consumer, n):
        while True:
            try:
                return await consumer.handle(n, f"{n:02}")
            except InFlight:
                continue

    outcomes = await asyncio.gather(*(deliver(each, n) for n in range(40) for each in consumers))
    assert sum(not outcome.replayed for outcome in outcomes) == 40
    assert await once.effects() == [f"{n:02}" for n in range(40)]
    if not once.sync:
        assert max(consumers[0].calls + consumers[1].calls) > 1


async def test_the_consumers_retention_is_the_one_recorded(once):
    await Consumer(once).handle("A", "A")
    record = await once.look_up(scope="messages", operation="billing", key="A")
    assert record.expires_at - record.completed_at == WEEK
    with pytest.raises(TypeError, match="retention"):
        once.once.consumer("billing")
    with pytest.raises(SetupError, match="retention"):
        Consumer(once, retention=None)


@pytest.mark.databases("sqlite")
async def test_ids_and_json_as_brokers_really_spell_them(once):
    billing, id = Consumer(once), uuid.uuid4()
    await billing.handle(id, b'{"a": 1, "b": [2]}')
    assert (await billing.handle(str(id).encode(), b'\xef\xbb\xbf{"b":[2],"a":1}\r\n')).replayed
    await billing.handle(1, b"\xff\x00")
    with pytest.raises(InvalidMessage):
        await billing.handle("1", b"\xff\x01")


@both_kinds
@pytest.mark.databases("sqlite")
async def test_an_erased_record_is_a_duplicate_but_a_handlers_own_error_is_not(once, batch):
    await Consumer(once, batch=batch).handle("A", "A")
    await once.erase_scope("messages")
    assert await Consumer(once, batch=batch).handle("A", "A") == Outcome(None, replayed=True)

    async def fail(message):
        raise ResultErased("From other work that the handler ran.")

    failing = Consumer(once, batch=batch, then=fail)
    with pytest.raises(ResultErased):
        await failing.handle("B", "B")
    assert [type(each) for each in await failing.handle_batch(("B", "B"), ("C", "C"))] == [ResultErased] * 2


@both_kinds
async def test_a_consumer_emits_once_for_a_message_delivered_twice(once, batch):
    billing = Consumer(once, batch=batch, then=lambda message: done(once.once.outbox.emit("billed")))
    first, second = await billing.handle("A", "A"), await billing.handle("A", "A")
    assert [event.id for event in await once.call(once.once.outbox.events)] == [first.value] == [second.value]
