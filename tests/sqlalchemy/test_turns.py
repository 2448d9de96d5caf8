import asyncio

import pytest

from onceward.db.drivers.sqlalchemy.turns import TaskTurns


@pytest.mark.parametrize("cancelled", ["never", "while waiting", "as its turn comes"])
async def test_tasks_get_their_turns_in_order_and_one_at_a_time(cancelled):
    turns, events = TaskTurns(), []

    async def use(name):
        await turns.wait()
        await turns.wait()
        turns.leave()
        events.append(f"{name} in")
        await asyncio.sleep(0)
        events.append(f"{name} out")
        turns.leave()

    await turns.wait()
    first, second = asyncio.create_task(use("first")), asyncio.create_task(use("second"))
    await asyncio.sleep(0)
    if cancelled == "while waiting":
        first.cancel()
    turns.leave()
    if cancelled == "as its turn comes":
        first.cancel()
    async with asyncio.timeout(10):
        await use("last")
    await asyncio.wait([first, second])
    names = ["first"] * (cancelled == "never") + ["second", "last"]
    assert events == [f"{name} {event}" for name in names for event in ("in", "out")]
