"""asyncpg takes no savepoint for a handler's first transaction: it undoes one by starting again."""

import asyncio

import asyncpg
import httpx
import pytest
from starlette.responses import PlainTextResponse

from onceward import AsyncOnceward
from onceward.web.asgi import IdempotencyMiddleware


@pytest.fixture
async def pool(postgres_url):
    async with asyncpg.create_pool(postgres_url, min_size=1, max_size=3) as pool:
        await AsyncOnceward(pool).migrate()
        await pool.execute("CREATE TABLE effects (name text)")
        yield pool


async def post(pool, handler):
    async def app(scope, receive, send):
        await PlainTextResponse(await handler())(scope, receive, send)

    once = AsyncOnceward(pool, wait=30)
    protected = IdempotencyMiddleware(app, once=once, scope=lambda _: "alice", effects="database")
    async with httpx.AsyncClient(transport=httpx.ASGITransport(protected)) as client:
        return await client.post("http://test/", headers={"Idempotency-Key": "k"})


async def write_and_roll_back(pool):
    with pytest.raises(asyncpg.DivisionByZeroError):
        async with pool.acquire() as conn, conn.transaction():
            await conn.execute("INSERT INTO effects VALUES ('undone')")
            await conn.execute("SELECT 1 / 0")


async def effects(pool):
    return [name for (name,) in await pool.fetch("SELECT name FROM effects")]


async def test_a_handler_that_rolls_back_still_holds_its_key_and_its_transaction(pool, postgres_url):
    outsider = await asyncpg.connect(postgres_url)

    async def handler():
        await write_and_roll_back(pool)
        await pool.execute("INSERT INTO effects VALUES ('kept')")
        assert not await effects(outsider)
        return await outsider.fetchval("SELECT onceward_hold_v1('alice', 'http', 'k', NULL, NULL)")

    assert (await post(pool, handler)).text == "busy"
    assert await effects(pool) == ["kept"]
    await outsider.close()


async def test_a_copy_that_takes_the_key_during_the_rollback_wins(pool, postgres_url):
    rival = await asyncpg.connect(postgres_url)
    lock = "hashtextextended(E'alice\\nhttp\\nk', 'onceward_records'::regclass::oid::bigint)"
    runs = []

    async def handler():
        runs.append(len(runs))
        if runs == [0]:
            queued = asyncio.create_task(rival.execute(f"SELECT pg_advisory_lock({lock})"))
            async with pool.acquire() as conn:
                transaction = conn.transaction()
                await transaction.start()
                while not await conn.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted"):
                    await asyncio.sleep(0.005)
                await transaction.rollback()
            await queued
            await rival.close()
        await pool.execute("INSERT INTO effects VALUES ($1)", f"run {runs[-1]}")
        return "done"

    assert (await post(pool, handler)).status_code == 200
    assert await effects(pool) == ["run 1"]


@pytest.mark.parametrize(
    "cache",
    [
        {"statement_cache_size": 1},
        {"max_cacheable_statement_size": 1},
        {"max_cached_statement_lifetime": 1e-9},
    ],
)
async def test_keys_hold_whatever_the_statement_cache_drops(pool, postgres_url, cache):
    async def work(conn):
        for number in range(3):
            await conn.fetchval(f"SELECT $1 + {number}", 1)
        return await conn.execute("INSERT INTO effects VALUES ($1)", "done")

    async with asyncpg.create_pool(postgres_url, min_size=1, max_size=1, **cache) as forgetful:
        # Each is as a new process, which has not seen the key completed.
        outcomes = [
            await AsyncOnceward(forgetful).run(work, scope="alice", operation="pay", key=key)
            for key in "abcab"
        ]
    assert [each.replayed for each in outcomes] == [False, False, False, True, True]
    assert await effects(pool) == ["done"] * 3
