"""What depends on the SQL or the driver."""

import asyncio
import threading
from decimal import Decimal

import pytest

from onceward import InFlight, KeyReused, OutcomeUnknown, PreconditionFailed
from tests.library.drivers import effect, reached
from tests.steps.payouts import WRITES, age, define, expire_leases, payout


async def test_runs_once_and_replays(once, provider):
    run = define(once, payout(provider.charge))
    first, second = await run(payload={"amount": Decimal(5)}), await run(payload={"amount": 5})
    assert (first.value, first.replayed, second.value, second.replayed) == ("ch_0", False, "ch_0", True)
    with pytest.raises(KeyReused):
        await run(payload={"amount": 6})
    assert (await once.effects(), len(provider.requests), await once.unfinished()) == (WRITES, 1, [])
    assert (await once.look_up(scope="alice", operation="payout", key="k")).expires_at


async def test_a_lost_answer_is_resumed_by_a_completer_under_the_same_key(once, database, provider):
    provider.faults = [TimeoutError]
    run = define(once, payout(provider.charge))
    with pytest.raises(OutcomeUnknown) as raised:
        await run(payload={"to": "é"})
    assert (raised.value.key, type(raised.value.__cause__)) == ("k", TimeoutError)
    (found,) = await once.unfinished()
    assert (found.state, found.steps, found.call) == ("waiting", {"reserve": "done"}, "send")
    assert (found.payload, found.last_error) == ({"to": "é"}, "TimeoutError")

    other = await database.process()
    define(other, payout(provider.charge))
    await expire_leases(once)
    assert await other.complete() == 1
    assert provider.requests == [found.provider_key] * 2
    assert ((await run(payload={"to": "é"})).replayed, await once.effects()) == (True, WRITES)


async def test_a_worker_that_lost_its_lease_commits_nothing(once, database, provider):
    sending, carry_on, taken, finish = (threading.Event() for _ in range(4))

    def waiting(started, go):
        async def body(op, payload):
            async def send(key):
                started.set()
                await op.until(go)
                return await provider.charge(key)

            return await payout(send)(op, payload)

        return body

    successor = define(await database.process(), waiting(taken, finish))
    slow = asyncio.create_task(define(once, waiting(sending, carry_on), lease=600)())
    await reached(sending)
    with pytest.raises(InFlight):
        await successor(wait=0)
    await expire_leases(once)
    second = asyncio.create_task(successor())
    await reached(taken)
    carry_on.set()
    with pytest.raises(OutcomeUnknown):
        await slow
    assert await once.effects() == ["reserve"]
    finish.set()
    assert ((await second).value, len(provider.charges), await once.effects()) == ("ch_0", 1, WRITES)


async def test_an_expired_provider_key_parks_until_reconciled(once, provider):
    provider.faults = [TimeoutError]
    run = define(once, payout(provider.charge))
    with pytest.raises(OutcomeUnknown):
        await run()
    await age(once, hours=25)
    with pytest.raises(OutcomeUnknown, match="awaits reconciliation"):
        await run()
    assert (await once.complete(), await once.purge(), len(provider.requests)) == (0, 0, 1)
    assert (await once.look_up(scope="alice", operation="payout", key="k")).state == "parked"
    (found,) = await once.unfinished(parked=True, scope="alice", operation="payout", key="k")
    assert (found.reason, await once.unfinished(after=found)) == ("key-expired", [])

    await once.resolve(found, "done", "ch_found")
    with pytest.raises(PreconditionFailed):
        await once.resolve(found, "not-done")
    assert ((await run()).value, len(provider.requests), await once.effects()) == ("ch_found", 1, WRITES)


async def test_a_slow_worker_still_reports_a_call_that_was_parked(once, database, provider):
    sending, carry_on = threading.Event(), threading.Event()

    async def body(op, payload):
        async def send(key):
            sending.set()
            await op.until(carry_on)
            return await provider.charge(key)

        return await payout(send, key_lifetime=None)(op, payload)

    slow = asyncio.create_task(define(once, body, lease=600)())
    await reached(sending)
    await expire_leases(once)
    with pytest.raises(OutcomeUnknown, match="awaits reconciliation"):
        await define(await database.process(), body)()
    carry_on.set()
    assert ((await slow).value, len(provider.requests), await once.effects()) == ("ch_0", 1, WRITES)


async def test_a_first_step_that_fails_leaves_the_key_free(once):
    async def refuse(sql):
        await effect("reserve")(sql)
        raise LookupError

    with pytest.raises(LookupError):
        await define(once, lambda op, payload: op.atomic("reserve", refuse))()
    assert (await once.effects(), await once.records(), await once.unfinished()) == ([], [], [])


async def test_copies_in_two_processes_make_one_call(once, database, provider):
    runs = [define(each, payout(provider.charge)) for each in (once, await database.process())]
    outcomes = await asyncio.gather(*(runs[number % 2](wait=60) for number in range(20)))
    assert sorted(outcome.replayed for outcome in outcomes) == [False] + [True] * 19
    assert (len(provider.requests), await once.effects()) == (1, WRITES)
