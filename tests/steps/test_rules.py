"""What does not depend on the database."""

import asyncio
import logging
import threading
from dataclasses import dataclass
from decimal import Decimal
from uuid import UUID

import pytest

from onceward import (
    Answer,
    InvalidRequest,
    OutcomeUnknown,
    RequestTooLarge,
    SetupError,
)
from onceward.hops.lease_rows import journal_entry, provider_key, read_journal
from tests.library.drivers import done, effect, reached
from tests.steps.payouts import WRITES, age, define, expire_leases, payout

pytestmark = pytest.mark.parametrize("driver", ["sqlite3", "aiosqlite"])


async def interrupted(run):
    with pytest.raises(OutcomeUnknown):
        await run()


async def only(process):
    (found,) = await process.unfinished()
    return found


async def test_stored_formats_do_not_change(once, provider):
    # printf 'step 000102030405060708090a0b0c0d0e0f send' | sha256sum, with a UUID's version and variant bits
    nonce, key = "000102030405060708090a0b0c0d0e0f", "01bd6b4b-8714-4126-a6a8-94ab844d04cb"
    assert provider_key(nonce, "send") == key
    assert read_journal(journal_entry("é 1", b'"a\\n"') * 2) == [("é 1", b'"a\\n"')] * 2
    provider.faults = [TimeoutError]
    run = define(once, payout(provider.charge))
    await interrupted(run)
    assert await once.sql("SELECT journal FROM onceward_leases") == [(b'reserve\t"done"\n',)]
    await once.sql(f"UPDATE onceward_leases SET nonce = '{nonce}'")
    await run()
    assert provider.requests[-1] == key


async def test_provider_keys_differ_between_steps_callers_and_lifetimes(once, provider):
    async def body(op, payload):
        return [await op.call(name, provider.charge) for name in ("fee", "send")]

    run = define(once, body)
    await run()
    await run(scope="bob")
    await once.sql("UPDATE onceward_records SET expires_at_ms = 1")
    await run()
    assert len({UUID(key) for key in provider.requests}) == 6


async def test_each_attempt_sees_the_stored_payload_and_results(once, provider):
    @dataclass
    class Order:
        amount: Decimal

    seen = []

    async def body(op, payload):
        seen.append(
            (payload, await op.atomic("a", effect("a", Order(Decimal("1.50")))), op.op.scope, op.op.key)
        )
        await op.call("send", provider.charge)

    provider.faults = [TimeoutError]
    run = define(once, body)
    with pytest.raises(OutcomeUnknown):
        await run(payload=Order(Decimal("2.0")))
    await run(payload={"amount": 2})
    assert repr(seen) == repr([({"amount": Decimal("2.0")}, {"amount": Decimal("1.50")}, "alice", "k")] * 2)


async def test_a_finished_call_is_not_repeated_when_the_next_step_fails(once, provider):
    failures = [ZeroDivisionError]

    async def settle(sql):
        await effect("settle")(sql)
        if failures:
            raise failures.pop()

    async def body(op, payload):
        await op.call("send", provider.charge)
        await op.atomic("settle", settle)

    run = define(once, body)
    await interrupted(run)
    await age(once, hours=1000)
    await run()
    assert (len(provider.requests), await once.effects()) == (1, ["settle"])


@pytest.mark.parametrize(("hours", "repeated"), [(23.5, True), (23.95, False)])
async def test_a_repeat_needs_a_lease_of_time_before_the_key_expires(once, provider, hours, repeated):
    provider.faults = [TimeoutError, TimeoutError]
    run = define(once, payout(provider.charge), lease=600)
    await interrupted(run)
    await age(once, hours / 2)
    await interrupted(run)  # which must not start the key's lifetime again
    await age(once, hours / 2)
    assert (await once.complete(), len(provider.requests)) == ((1, 3) if repeated else (0, 2))


async def test_a_key_that_expires_after_the_take_over_is_not_repeated(once, database, provider):
    resumed, carry_on = threading.Event(), threading.Event()

    async def slow(op, payload):
        resumed.set()
        await op.until(carry_on)
        await payout(provider.charge)(op, payload)

    provider.faults = [TimeoutError]
    await interrupted(define(once, payout(provider.charge)))
    second = asyncio.create_task(interrupted(define(await database.process(), slow)))
    await reached(resumed)
    await age(once, hours=25)
    carry_on.set()
    await second
    assert ((await only(once)).reason, len(provider.requests)) == ("key-expired", 1)


async def test_a_call_without_a_key_is_never_repeated_unless_it_was_not_sent(once, provider):
    provider.ignores_keys, provider.faults = True, [ConnectionRefusedError, TimeoutError]
    run = define(once, payout(provider.charge, key_lifetime=None, not_sent=ConnectionRefusedError))
    await interrupted(run)
    assert (await only(once)).state == "waiting"
    await interrupted(run)
    await interrupted(run)
    found = await only(once)
    assert (found.reason, await once.complete(), len(provider.charges)) == ("unrepeatable", 0, 1)
    assert (once.once.counts["parked"], (await once.gauges())["parked_operations"]) == (1, 1)
    with pytest.raises(InvalidRequest, match="not safe to repeat"):
        await once.resolve(found, "resume")

    provider.charges.clear()
    await once.resolve(found, "not-done")
    assert (await once.complete(), len(provider.charges), await once.effects()) == (1, 1, WRITES)


async def test_a_repeat_that_was_not_sent_leaves_the_first_in_doubt(once, provider):
    provider.faults = [TimeoutError, ConnectionRefusedError]
    run = define(once, lambda op, _: op.call("send", provider.charge, not_sent=ConnectionRefusedError))
    await interrupted(run)
    await interrupted(run)
    await run()
    assert len(provider.charges) == 1


async def test_a_completer_pauses_and_parks_what_keeps_failing(once, provider, caplog):
    provider.faults = [TimeoutError] * 3
    run = define(once, payout(provider.charge), max_runs=2)
    with caplog.at_level(logging.DEBUG, "onceward"):
        await interrupted(run)
        await once.sql("UPDATE onceward_leases SET due_at_ms = due_at_ms + 600000")
        assert (await once.complete(), len(provider.requests)) == (0, 1)
        for _ in range(4):
            await expire_leases(once)
            assert await once.complete() == 0
    found = await only(once)
    assert (found.reason, len(provider.requests)) == ("keeps-failing", 3)
    assert "TimeoutError" in caplog.text
    assert "secret-detail" not in caplog.text
    await once.resolve(found, "resume")
    assert (await once.complete(), len(provider.charges), await once.effects()) == (1, 1, WRITES)


async def test_background_completers_finish_each_operation_once(once, database, provider):
    provider.faults = [TimeoutError] * 30
    other = await database.process()
    run, _ = (define(each, payout(provider.charge)) for each in (once, other))
    for key in range(30):
        with pytest.raises(OutcomeUnknown):
            await run(key=key)
    await expire_leases(once)
    completers = [each.once.completer(interval=0.05) for each in (once, other)]
    for completer in completers:
        await done(completer.__enter__() if once.sync else completer.__aenter__())
    while await once.unfinished():
        await asyncio.sleep(0.02)
    for completer in completers:
        await done(
            completer.__exit__(None, None, None) if once.sync else completer.__aexit__(None, None, None)
        )
    assert (len(provider.requests), await once.effects()) == (60, sorted(WRITES * 30))


@pytest.mark.parametrize(
    "names", [["reserve", "pay"], ["reserve", "audit", "send"], ["hold"], ["reserve"], []]
)
async def test_changed_steps_park_the_operation(once, database, provider, names):
    async def changed(op, payload):
        for name in names:
            await (
                op.call(name, provider.charge) if name in ("pay", "send") else op.atomic(name, effect(name))
            )

    provider.faults = [TimeoutError]
    await interrupted(define(once, payout(provider.charge)))
    await interrupted(define(await database.process(), changed))
    assert ((await only(once)).reason, len(provider.requests)) == ("steps-changed", 1)
    assert await once.effects() == ["reserve"]


async def test_a_swallowed_error_of_a_call_cannot_end_or_steer_the_operation(once, provider):
    async def body(op, compensate):
        try:
            await op.call("send", provider.charge)
        except TimeoutError:
            return await op.atomic("refund", effect("refund")) if compensate else "failed"

    provider.faults = [TimeoutError] * 2
    run = define(once, body)
    with pytest.raises(SetupError, match="catch it inside"):
        await run(key="a", payload=True)
    with pytest.raises(OutcomeUnknown):
        await run(key="b", payload=False)
    assert ([each.call for each in await once.unfinished()], await once.effects()) == (["send"] * 2, [])


async def test_a_refusal_by_a_transaction_may_become_the_result(once):
    async def refuse(sql):
        raise LookupError

    async def body(op, payload):
        try:
            await op.atomic("reserve", refuse)
        except LookupError:
            return "no funds"

    run = define(once, body)
    assert [(await run()).value, (await run()).replayed] == ["no funds", True]


async def test_closing_commits_with_the_applications_own_writes(once, provider):
    provider.faults = [TimeoutError]
    run = define(once, payout(provider.charge, key_lifetime=None))
    await interrupted(run)
    found = await only(once)

    def close(fail):
        async def work(sql):
            await effect("release")(sql)
            await done(once.once.resolve(found, "close", {"cancelled": True}))
            if fail:
                raise LookupError

        return once.adapt(work)

    with pytest.raises(LookupError):
        await once.atomic(close(fail=True))
    assert await only(once) == found
    await once.atomic(close(fail=False))
    assert ((await run()).value, await once.effects()) == ({"cancelled": True}, ["release", "reserve"])


async def test_only_a_parked_operation_is_resolved_and_only_by_a_fit_verdict(once, provider):
    provider.faults = [TimeoutError]
    await interrupted(define(once, payout(provider.charge)))
    found = await only(once)
    for arguments, message in [
        (["done", "ch"], "not parked"),
        (["finished"], "must be one of"),
        (["not-done", 1], "takes no value"),
        (["done", Answer(200)], "not an HTTP answer"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            await once.resolve(found, *arguments)
    assert await only(once) == found


async def test_unfinished_work_outlives_its_retention(once, provider):
    provider.faults = [TimeoutError]
    run = define(once, payout(provider.charge), retention=0.001)
    await interrupted(run)
    await asyncio.sleep(0.02)
    assert (await once.purge(), await once.records()) == (0, ["k"])
    await run()
    await asyncio.sleep(0.02)
    await once.purge()  # unless the write's own purge came first
    assert (await once.records(), len(provider.charges)) == ([], 1)


async def test_starting_inside_a_transaction_is_an_error(once, database, provider):
    for process in (once, await database.process()):
        operation = define(process, payout(provider.charge)).operation
        with pytest.raises(SetupError, match="inside a transaction"):
            await once.run(lambda sql, operation=operation: done(operation(scope="alice", key="k")))
    assert (provider.requests, await once.records()) == ([], [])


async def test_misuse_is_named(once, provider):
    async def twice(op, payload):
        for _ in range(2):
            await op.call("send", provider.charge)

    bodies = [
        ("Two steps are named", twice),
        ("printable", lambda op, _: op.call("a\tb", provider.charge)),
        ("one after another", lambda op, _: op.atomic("a", lambda sql: op.call("b", provider.charge))),
        ("exception class", lambda op, _: op.call("a", provider.charge, not_sent=[OSError])),
        ("key_lifetime", lambda op, _: op.call("a", provider.charge, key_lifetime="24h")),
        ("ended Onceward's transaction", lambda op, _: op.atomic("a", lambda sql: sql("COMMIT"))),
    ]
    for message, body in bodies:
        with pytest.raises(SetupError, match=message):
            await define(once, body, name=message)()
    with pytest.raises(SetupError, match="Two functions"):
        define(once, twice, name="printable")
    with pytest.raises(SetupError, match="name that will not change"):
        once.once.steps(twice)
    with pytest.raises(SetupError, match="async function"):
        once.once.steps("kind")(twice if once.sync else print)


async def test_limits(database, provider):
    once = await database.process(max_result_bytes=100)
    run = define(once, lambda op, size: op.atomic("a", effect("a", "x" * size)))
    with pytest.raises(RequestTooLarge):
        await run(payload="x" * 100)
    with pytest.raises(Exception, match="over 100 bytes together"):
        await run(payload=100)
    assert (await once.effects(), await once.records()) == ([], [])
