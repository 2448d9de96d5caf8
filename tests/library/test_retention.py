import asyncio

from onceward import Item
from tests.library.drivers import effect


async def fill(process, prefix, count, retention):
    async def nothing(sql, items):
        return [None] * len(items)

    items = [Item(scope="s", operation="o", key=f"{prefix}{n}", retention=retention) for n in range(count)]
    assert not any(isinstance(result, Exception) for result in await process.run_batch(nothing, items))


async def expire_all(process):
    await process.sql("UPDATE onceward_records SET expires_at_ms = 1")


async def test_writes_remove_expired_records_without_a_cron_job(once):
    await fill(once, "old", 300, 3600)
    await expire_all(once)
    await fill(once, "new", 500, 3600)
    assert {key[:3] for key in await once.records()} == {"new"}


async def test_two_purgers_beside_writes_leave_live_and_unfinished_records(once, database):
    for prefix in "ab":
        await fill(once, prefix, 600, 3600)
    await expire_all(once)
    await once.sql(
        "UPDATE onceward_records SET state = 'pending', result = NULL, expires_at_ms = NULL "
        "WHERE idempotency_key = 'a0'"
    )
    other = await database.process()
    keys = [f"b{number}" for number in range(20)]
    await asyncio.gather(once.purge(), other.purge(), *(once.run(effect(k), k, "s", "o") for k in keys))
    await once.purge()
    assert await once.records() == sorted(["a0", *keys])
    assert await once.effects() == sorted(keys)
