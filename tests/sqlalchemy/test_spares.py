"""While protected work overlaps, a connection skips the pool, unless the application could tell."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from sqlalchemy import event

from onceward.db.drivers.sqlalchemy import spares
from tests.sqlalchemy.engines import App
from tests.support.postgres import query
from tests.support.processes import wait_until

pytestmark = pytest.mark.databases("postgres", "mysql")


@asynccontextmanager
async def counting_visits(package, url, monkeypatch, longest_away_s=3600, pool_size=2):
    monkeypatch.setattr(spares, "_LONGEST_AWAY_S", longest_away_s)
    async with App(package, url, pool_size=pool_size, max_overflow=0) as app:
        await app.create_tables()
        pool, app.visits = app.engine.pool, []
        connect = pool.connect_apart
        pool.connect_apart = lambda: app.visits.append(1) or connect()
        yield app
        await asyncio.to_thread(wait_until, lambda: pool.checkedout() == 0)


async def run_three_in_a_queue(app):
    """Gives how often they went to the pool."""
    gate = app.once._store.write_gate
    await gate.enter(app.once._store.loop_runner, "other")
    queued = asyncio.gather(*(app.run(lambda conn, name=name: app.note(name)) for name in "abc"))
    await asyncio.to_thread(wait_until, lambda: gate.waiting.size == 3)
    app.visits.clear()
    gate.leave("other")
    await queued
    visits = len(app.visits)
    assert await app.notes() == ["a", "b", "c"]
    return visits


@asynccontextmanager
async def beside_other_work(app):
    store = app.once._store
    await store.write_gate.enter(store.loop_runner, "other")
    app.visits.clear()
    yield
    store.write_gate.leave("other")


async def run_three_in_turn(app):
    for name in "abc":
        await app.run(lambda conn, name=name: app.note(name))
    return len(app.visits)


async def test_work_that_overlaps_shares_one_visit_to_the_pool(package, url, monkeypatch):
    async with counting_visits(package, url, monkeypatch, pool_size=3) as app, beside_other_work(app):
        assert await run_three_in_turn(app) == 1


async def test_work_that_is_alone_keeps_nothing(package, url, monkeypatch):
    async with counting_visits(package, url, monkeypatch, pool_size=3) as app:
        await app.run(lambda conn: None)
        assert app.engine.pool.checkedout() == 0


async def test_a_spare_that_has_lain_too_long_is_not_used(package, url, monkeypatch):
    async with counting_visits(package, url, monkeypatch, -1, pool_size=3) as app, beside_other_work(app):
        assert await run_three_in_turn(app) == 3


async def test_the_rest_of_the_application_never_waits_for_a_spare(package, url, monkeypatch):
    async with counting_visits(package, url, monkeypatch, pool_size=3) as app, beside_other_work(app):
        await app.run(lambda conn: None)
        assert app.engine.pool.checkedout() == 1
        app.engine.pool._timeout = 1
        whole_pool = [await app.call(app.engine.connect) for _ in range(3)]
        for connection in whole_pool:
            await app.call(connection.close)


async def leave_spares(app, count):
    driver = app.once._store.driver
    on_a_thread = app.once._store.loop_runner.io
    links = [await on_a_thread(driver.connect()) for _ in range(count)]
    for link in links:
        link.wanted = True
        await on_a_thread(link.release())
    assert app.engine.pool.checkedout() == count


@pytest.mark.databases("postgres")
async def test_spares_that_lost_their_server_cost_one_attempt_between_them(package, url, monkeypatch):
    async with counting_visits(package, url, monkeypatch, pool_size=13) as app, beside_other_work(app):
        await leave_spares(app, 12)
        query(
            url,
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()",
        )
        await app.run(lambda conn: app.note("paid"))
        assert await app.notes() == ["paid"]


async def test_disposing_of_an_engine_closes_its_spares(package, url, monkeypatch):
    async with counting_visits(package, url, monkeypatch, pool_size=4) as app:
        closed = []
        event.listen(app.engine, "close", lambda connection, record: closed.append(connection))
        async with beside_other_work(app):
            await leave_spares(app, 3)
        await app.call(app.engine.dispose)
        assert len(closed) == 3


async def test_a_queue_shares_one_visit_to_the_pool(package, url, monkeypatch):
    async with counting_visits(package, url, monkeypatch) as app:
        assert await run_three_in_a_queue(app) == 1


@pytest.mark.parametrize("listened_to", ["checkout", "checkin", "reset"])
async def test_a_pools_listeners_see_every_transaction(package, url, monkeypatch, listened_to):
    async with counting_visits(package, url, monkeypatch) as app:
        event.listen(app.engine, listened_to, lambda connection, record, *more: None)
        assert await run_three_in_a_queue(app) == 3


async def test_a_connection_that_has_long_been_away_goes_back(package, url, monkeypatch):
    async with counting_visits(package, url, monkeypatch, longest_away_s=-1) as app:
        assert await run_three_in_a_queue(app) == 3


async def test_the_rest_of_the_application_gets_its_turn_at_a_pool_that_is_used_up(package, url, monkeypatch):
    async with counting_visits(package, url, monkeypatch) as app:
        other = await app.call(app.engine.connect)
        assert await run_three_in_a_queue(app) == 3
        await app.call(other.close)


async def test_a_spare_goes_back_if_its_taker_gives_up(package, url, monkeypatch):
    async with counting_visits(package, url, monkeypatch) as app:
        store = app.once._store
        gate = store.write_gate
        await gate.enter(store.loop_runner, "other")
        first = asyncio.ensure_future(app.run(lambda conn: None))
        await asyncio.to_thread(wait_until, lambda: gate.waiting.size)
        taker = asyncio.ensure_future(gate.enter(store.loop_runner, "alice"))
        await asyncio.to_thread(wait_until, lambda: gate.waiting.size == 2)
        gate.leave("other")
        await asyncio.gather(first, taker)
        assert app.engine.pool.checkedout() == 1
        gate.leave("alice")


async def test_a_pools_only_connection_always_goes_back(package, url, monkeypatch):
    async with counting_visits(package, url, monkeypatch, pool_size=1) as app:
        assert await run_three_in_a_queue(app) == 3
