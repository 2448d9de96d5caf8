"""Every driver, with its default settings, behind PgBouncer in transaction mode."""

import asyncio
import contextlib
import functools

import psycopg
import pytest

from onceward import Item, KeyReused
from tests.cluster.workers import open_worker
from tests.http import django_pairs
from tests.http.pairs import PAIRS
from tests.http.site import Intent, Site, assert_fresh, assert_replays
from tests.ledger.served import Tenant, audit, together
from tests.library.drivers import DRIVERS, effect
from tests.support.processes import onceward_serve

SESSIONS = 3
NAMES = [name for name, (url, _) in DRIVERS.items() if url == "postgres_url"]
STATE = """SELECT array(SELECT name FROM pg_prepared_statements),
    array(SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val
        AND name NOT IN ('application_name', 'client_encoding', 'DateStyle', 'TimeZone')),
    array(SELECT objid FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
    coalesce(current_setting('onceward.claim', true), '')"""


def session_states(url):
    """What is left in each of the pooler's server sessions. It opens those that are missing."""
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(psycopg.connect(url)) for _ in range(SESSIONS)]
        return [connection.execute(STATE).fetchone() for connection in connections]


CLEAN = [([], [], [], "")] * SESSIONS


@pytest.fixture
def pooled_url(postgres_url, pgbouncer):
    url = pgbouncer(postgres_url, default_pool_size=SESSIONS)
    assert session_states(url) == CLEAN
    return url


@pytest.mark.parametrize("name", [*NAMES, "psycopg-async-url"])
async def test_a_driver_works_and_leaves_no_session_state(pooled_url, stack, name):
    workers = [await open_worker(name, pooled_url, stack, size=4, wait=30) for _ in range(2)]
    first = workers[0]
    await asyncio.gather(*(worker.migrate() for worker in workers))
    await first.sql("CREATE TABLE effects (name text NOT NULL)")
    keys = [f"k{number:02}" for number in range(30)]  # psycopg prepares a statement at its sixth use

    async def work(sql, key):
        await sql("SELECT count(*) FROM effects WHERE false")
        return await effect(key, key)(sql)

    async def fail(sql):
        await effect("undone")(sql)
        raise ZeroDivisionError

    async def in_batch(sql, items):
        return [await work(sql, item.key) for item in items]

    outcomes = await asyncio.gather(
        *(worker.run(lambda sql, key=key: work(sql, key), key=key) for key in keys for worker in workers)
    )
    assert [outcome.value for outcome in outcomes] == [key for key in keys for _ in workers]
    assert sum(not outcome.replayed for outcome in outcomes) == len(keys)
    with pytest.raises(KeyReused):
        await first.run(fail, key=keys[0], payload="another")
    with pytest.raises(ZeroDivisionError):
        await first.run(fail, key="failed")
    items = [Item(scope="alice", operation="pay", key=key) for key in (keys[0], "x", "y")]
    assert [each.replayed for each in await first.run_batch(in_batch, items)] == [True, False, False]
    assert (await first.look_up(scope="alice", operation="pay", key="x")).state == "completed"
    assert await first.preconditions()
    assert await first.purge() == 0
    assert await first.effects() == [*keys, "x", "y"]
    assert session_states(pooled_url) == CLEAN


async def test_a_direct_connection_keeps_its_prepared_statements(postgres_url, stack):
    for name in ("asyncpg", "psycopg"):
        worker = await open_worker(name, postgres_url, stack, size=1)
        await worker.migrate()
        for number in range(7):
            await worker.run(lambda sql: sql("SELECT 1"), key=f"{name}{number}")
        assert await worker.sql("SELECT 1 FROM pg_prepared_statements WHERE statement = 'SELECT 1'")


PAIRS_BY_NAME = {pair.name: pair for pair in [*PAIRS, *django_pairs.PAIRS]}


@pytest.mark.parametrize(
    "name", ["django-plain-postgres", "fastapi-sync-postgres", "fastapi-async-postgres", "flask-postgres"]
)
def test_an_application_works(pooled_url, tmp_path, name):
    with contextlib.ExitStack() as stack:
        site = Site(PAIRS_BY_NAME[name], pooled_url, tmp_path, stack)
        servers = [site.first, site.second]
        intents = [Intent(site) for _ in range(20)]
        sent = [intent.start(to=servers[number % 2]) for number, intent in enumerate(intents)]
        for intent, first in zip(intents, sent, strict=True):
            assert_fresh(first.result())
            assert_replays(intent.send(to=site.second), first.result())
            assert intent.effects == 1
        assert session_states(pooled_url) == CLEAN


def test_the_service_works(pooled_url, spawn):
    server = spawn(onceward_serve("--db", pooled_url, "--workers", 2))
    with contextlib.closing(Tenant(pooled_url, server.url, A=5000, B=0)) as tenant:
        calls = [functools.partial(tenant.transfer, key=f"k{number}") for number in range(30)]
        firsts = together(calls)
        assert {answer.status_code for answer in firsts} == {201}
        assert [answer.content for answer in together(calls)] == [answer.content for answer in firsts]
        assert tenant.transfer(token=tenant.token()).status_code == 201
        assert tenant.balances() == {"A": 1900, "B": 3100}
    audit(pooled_url)
    assert session_states(pooled_url) == CLEAN
