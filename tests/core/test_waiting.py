import asyncio
import time

import pytest

from onceward import Unavailable
from onceward.core.deadlines import deadlines_of
from onceward.core.gate import FairQueue, Gate
from onceward.core.runner import ASYNC


def test_scopes_take_turns():
    queue = FairQueue(10)
    for entry in ["a1", "a2", "a3", "b1", "c1", "b2"]:
        assert queue.push(entry[0], entry) is None
    assert queue.take(6) == ["a1", "b1", "c1", "a2", "b2", "a3"]


def test_a_full_queue_refuses_the_scope_that_filled_it():
    queue = FairQueue(3)
    assert [queue.push("flood", number) for number in range(5)] == [None, None, None, 3, 4]
    assert queue.push("quiet", "welcome") == 2
    assert queue.take(9) == [0, "welcome", 1]


def test_the_longest_line_loses_even_after_another_was_longest():
    queue = FairQueue(20)
    for name in "ab" * 10:
        queue.push(name, name)
    assert sorted(queue.push(newcomer, newcomer) for newcomer in "cdefghijkl") == list("aaaaabbbbb")


async def test_a_waiter_that_leaves_gives_up_no_place():
    gate = Gate(places=1, max_queue=5, timeout_s=60)
    await gate.enter(ASYNC, "a")
    early, late, patient = (asyncio.create_task(gate.enter(ASYNC, "a")) for _ in range(3))
    await asyncio.sleep(0)
    early.cancel()
    await asyncio.sleep(0)
    gate.leave("a")
    late.cancel()  # admitted, but not yet woken
    await asyncio.wait_for(patient, 30)
    assert early.cancelled() and late.cancelled()


async def test_a_group_wakes_together_in_its_order_and_without_its_cancelled_members():
    gate, entered = Gate(places=8, max_queue=5, timeout_s=60), []

    async def enter(scope):
        await gate.enter(ASYNC, scope)
        entered.append(scope)

    for scope in "01234567":
        await gate.enter(ASYNC, scope)
    waiters = [asyncio.create_task(enter(scope)) for scope in "abcd"]
    for scope in "012":
        await asyncio.sleep(0)
        gate.leave(scope)
    assert entered == []
    waiters.pop(1).cancel()
    await asyncio.wait_for(asyncio.gather(*waiters), 30)
    assert entered == ["a", "c", "d"]


async def test_a_wait_for_a_place_ends():
    gate = Gate(places=1, max_queue=5, timeout_s=0.02)
    await gate.enter(ASYNC, "a")
    with pytest.raises(Unavailable):
        await gate.enter(ASYNC, "b")


async def test_a_limit_expires_after_its_time_and_inside_a_longer_one():
    started = time.monotonic()
    with ASYNC.limit(60), pytest.raises(TimeoutError), ASYNC.limit(0.05):
        await asyncio.sleep(60)
    assert time.monotonic() - started >= 0.05
    assert not asyncio.current_task().cancelling()
    assert not deadlines_of(asyncio.get_running_loop()).alarms


async def test_a_limit_that_was_met_cancels_nothing_and_leaves_the_others_running():
    with pytest.raises(TimeoutError), ASYNC.limit(0.2):
        with ASYNC.limit(0.01):
            pass
        await asyncio.sleep(60)


async def test_a_limit_does_not_swallow_a_cancellation():
    async def cancelled_as_it_expires():
        with ASYNC.limit(0.01):
            try:
                await asyncio.sleep(60)
            finally:
                asyncio.current_task().cancel()

    task = asyncio.create_task(cancelled_as_it_expires())
    await asyncio.wait([task])
    assert task.cancelled()
