"""While protected work overlaps, a connection skips asyncpg's pool, whose rules still hold."""

import asyncio
import uuid
from contextlib import asynccontextmanager

import asyncpg
import pytest

from onceward import AsyncOnceward


@asynccontextmanager
async def beside_other_work(url, **options):
    async with asyncpg.create_pool(url, min_size=1, max_size=3, **options) as pool:
        once = AsyncOnceward(pool)
        await once.migrate()
        store = once._store
        await store.write_gate.enter(store.runner, "other")
        try:
            yield once, pool
        finally:
            store.write_gate.leave("other")
        assert checked_out(pool) == 0


def checked_out(pool):
    return pool.get_size() - pool.get_idle_size()


def run(once, work):
    return once.run(work, scope="ann", operation="pay", key=uuid.uuid4())


async def backend(once):
    return (await run(once, lambda conn: conn.fetchval("SELECT pg_backend_pid()"))).value


async def test_the_next_transaction_gets_the_connection_and_the_last_loses_it(postgres_url):
    async with beside_other_work(postgres_url) as (once, pool):
        lent = []

        async def work(conn):
            lent.append(conn)
            return await conn.fetchval("SELECT pg_backend_pid()")

        first = await run(once, work)
        assert checked_out(pool) == 1
        assert await backend(once) == first.value
        with pytest.raises(asyncpg.InterfaceError, match="released"):
            await lent[0].execute("SELECT 1")


async def forget_tenant(connection):
    await connection.execute("SET app.tenant = ''")


@pytest.mark.parametrize("reset", [None, forget_tenant])
async def test_a_spare_is_reset(postgres_url, reset):
    async with beside_other_work(postgres_url, reset=reset) as (once, _):
        await run(once, lambda conn: conn.execute("SET app.tenant = 'ann'"))
        assert (await run(once, lambda conn: conn.fetchval("SHOW app.tenant"))).value == ""


async def test_a_connection_whose_reset_fails_is_closed(postgres_url):
    failures = []

    async def reset(connection):
        if failures:
            raise failures.pop()

    async with beside_other_work(postgres_url, reset=reset) as (once, _):
        failures.append(RuntimeError("Scripted failure"))
        assert await backend(once) != await backend(once)


async def test_a_pool_with_a_setup_hook_runs_it_for_each_transaction(postgres_url):
    calls = []

    async def setup(connection):
        calls.append(1)

    async with beside_other_work(postgres_url, setup=setup) as (once, _):
        calls.clear()
        await backend(once), await backend(once)
        assert len(calls) == 2


async def test_a_worn_connection_is_replaced(postgres_url):
    async with beside_other_work(postgres_url, max_queries=1) as (once, _):
        assert await backend(once) != await backend(once)


async def test_an_expired_spare_is_not_used(postgres_url):
    async with beside_other_work(postgres_url) as (once, pool):
        first = await backend(once)
        await pool.expire_connections()
        assert await backend(once) != first


async def test_a_spare_that_the_server_closed_leaves_its_holders_next_user_alone(postgres_url):
    async with beside_other_work(postgres_url) as (once, pool):
        outsider = await pool.acquire()
        await outsider.execute("SELECT pg_terminate_backend($1, 5000)", await backend(once))
        async with asyncio.timeout(30):
            while pool.get_size() > 1:
                await asyncio.sleep(0.01)
        successor = await pool.acquire_apart()
        assert await backend(once) != await successor.fetchval("SELECT pg_backend_pid()")
        await pool.release(outsider), await pool.release(successor)


async def test_the_rest_of_the_application_never_waits_for_a_spare(postgres_url):
    async with beside_other_work(postgres_url) as (once, pool):
        asked_earlier = [pool.acquire(timeout=5) for _ in range(3)]
        await backend(once)
        whole_pool = [await each for each in asked_earlier]
        assert checked_out(pool) == 3
        await asyncio.gather(*map(pool.release, whole_pool))


async def test_one_who_waits_at_the_pool_gets_the_connection(postgres_url):
    async with beside_other_work(postgres_url) as (once, pool):
        held, started, finish = [await pool.acquire(), await pool.acquire()], asyncio.Event(), asyncio.Event()

        async def work(conn):
            started.set()
            await finish.wait()

        running = asyncio.create_task(run(once, work))
        await started.wait()
        asyncio.get_running_loop().call_soon(finish.set)
        held.append(await pool.acquire(timeout=5))
        await asyncio.gather(running, *map(pool.release, held))
