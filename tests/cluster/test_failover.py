"""The library and the service on a real Patroni cluster. All drivers meet each fault together."""

import asyncio
import contextlib
import itertools
import time
from urllib.parse import urlsplit

import httpx
import psycopg
import pytest

from onceward import InFlight, Item, Outcome, OutcomeUnknown, Unavailable
from onceward.db.postgres import Postgres
from tests.cluster.workers import on_each, open_worker, open_workers
from tests.ledger.served import Tenant
from tests.library.drivers import effect
from tests.support.postgres import query
from tests.support.processes import onceward_serve, wait_until

PROMISED_SECONDS = 10
CALLERS = 9  # three times the pool, so that most of them are queueing when the fault comes
WAITING_FOR_STANDBY = "FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND datname = current_database()"


async def until(condition, what):
    await asyncio.to_thread(wait_until, condition, timeout_seconds=90, what=what)


class Served:
    """The service, with the face of a worker. Whatever the work, it makes a transfer."""

    def __init__(self, url, server):
        with contextlib.closing(Tenant(url, server.url, A=10**9, B=0)) as tenant:
            self.client = httpx.AsyncClient(
                base_url=server.url, headers=tenant.headers, timeout=60, trust_env=False
            )

    async def run(self, work, key):
        await asyncio.sleep(0.2)
        order = {"from": "A", "to": "B", "amount": 1}
        answer = await self.client.post("/transfers", json=order, headers={"Idempotency-Key": key})
        if answer.status_code in (409, 503) and answer.headers["Retry-After"].isdigit():
            raise Unavailable(answer.text)
        assert answer.status_code == 201, answer.text


@pytest.fixture
async def served(cluster_url, spawn):
    served = await asyncio.to_thread(Served, cluster_url, spawn(onceward_serve("--db", cluster_url)))
    async with served.client:
        yield served


class Traffic:
    """Callers that repeat each key until it is acknowledged."""

    def __init__(self, name, worker):
        self.name, self.worker = name, worker
        self.acknowledged = {}  # key: when
        self.refusals = 0
        self.slowest_seconds = 0
        self._numbers = itertools.count()
        self._stopping = False

    async def __aenter__(self):
        self._callers = asyncio.gather(*(self._call() for _ in range(CALLERS)))
        return self

    async def __aexit__(self, kind, *raised):
        self._stopping = True
        self._giving_up = kind is not None
        await self._callers

    async def _call(self):
        while not self._stopping:
            key = f"{self.name}-{next(self._numbers)}"
            while not (await self._try(key) or (self._stopping and self._giving_up)):
                await asyncio.sleep(1)  # as Retry-After says

    async def _try(self, key):
        async def work(sql):
            await sql(f"INSERT INTO effects SELECT '{key}' FROM pg_sleep(0.3)")

        started = time.monotonic()
        try:
            await self.worker.run(work, key=key)
        except Unavailable, OutcomeUnknown, InFlight:
            self.refusals += 1
        else:
            self.acknowledged[key] = time.monotonic()
        self.slowest_seconds = max(self.slowest_seconds, time.monotonic() - started)
        return key in self.acknowledged

    def first_after(self, moment):
        return min((when for when in list(self.acknowledged.values()) if when > moment), default=None)


@pytest.mark.parametrize("fault", ["freeze", "crash"])
async def test_workers_follow_a_promotion(cluster, cluster_url, on_primary, stack, served, fault):
    # At SERIALIZABLE these slow writes conflict, and their retries take up to 6 s with no fault at all.
    workers = await open_workers(cluster_url, stack, isolation="read-committed") | {"service": served}

    async def all_acknowledge_after(moment):
        await until(lambda: all(each.first_after(moment) for each in traffic), "every driver to commit")
        return {each.name: round(each.first_after(moment) - moment, 1) for each in traffic}

    async with contextlib.AsyncExitStack() as running:
        traffic = [await running.enter_async_context(Traffic(*each)) for each in workers.items()]
        old = cluster.primary()
        running.callback(old.thaw)
        await all_acknowledge_after(0)
        await asyncio.to_thread(getattr(old, fault))
        await until(lambda: all(each.refusals for each in traffic), "every driver to refuse")
        await asyncio.to_thread(cluster.fail_over, old)
        followed = await all_acknowledge_after(time.monotonic())
        await asyncio.to_thread(cluster.heal)
        assert not old.is_primary()
        await all_acknowledge_after(time.monotonic())

    slowest = {each.name: round(each.slowest_seconds, 1) for each in traffic}
    print(f"followed after {followed}\nslowest answer {slowest}")
    assert max(followed.values()) < PROMISED_SECONDS
    assert max(slowest.values()) < PROMISED_SECONDS
    assert on_primary("SELECT count(*) FROM ledger_transfers") == [(len(traffic.pop().acknowledged),)]
    effects = [name for (name,) in on_primary("SELECT name FROM effects")]
    assert sorted(effects) == sorted(key for each in traffic for key in each.acknowledged)


async def test_no_answer_acknowledges_what_the_standby_lacks(
    cluster, cluster_url, on_primary, stack, monkeypatch
):
    workers = await open_workers(cluster_url, stack, size=6)
    await on_each(workers, lambda name, worker: worker.sql("SELECT 1"))

    def write(key):
        return on_each(workers, lambda name, worker: worker.run(effect(f"{key}-{name}"), key=f"{key}-{name}"))

    async def stop_waiting():
        """As an operator might. The commits stand on the primary, and only there."""
        waiting = f"SELECT count(*) >= {len(workers)} {WAITING_FOR_STANDBY}"
        await until(lambda: on_primary(waiting)[0][0], "the commits to wait")
        await until(lambda: not on_primary(f"SELECT pg_cancel_backend(pid) {WAITING_FOR_STANDBY}"), "none")

    async def each_way_to_ask(name, worker):
        key = {"scope": "alice", "operation": "pay", "key": f"hung-{name}"}
        return await asyncio.gather(
            worker.run(effect("again"), **key),
            worker.run(effect("again"), key=f"cancelled-{name}", payload="another"),
            worker.run_batch(None, [Item(**key)]),
            worker.look_up(**key),
            worker.call(worker.once.atomic, worker.adapt(lambda sql: sql("TABLE effects")), read_only=True),
            return_exceptions=True,
        )

    with cluster.standbys_cut_off():
        cancelled, _ = await asyncio.gather(write("cancelled"), stop_waiting())
        hung = await write("hung")
        await stop_waiting()
        assert on_primary("SELECT count(*) FROM effects") == [(2 * len(workers),)]
        asked = await on_each(workers, each_way_to_ask)

        # The test can fail: without the wait, a replay gets out.
        with monkeypatch.context() as planted:
            planted.setattr(Postgres, "confirm", lambda *_: asyncio.sleep(0))
            assert (await workers["asyncpg-url"].run(effect("again"), key="hung-asyncpg-url")).replayed

    for name in workers:
        assert isinstance(cancelled[name], OutcomeUnknown), name
        assert isinstance(hung[name], OutcomeUnknown), name
        for answer in asked[name]:
            (error,) = answer if isinstance(answer, list) else [answer]
            assert isinstance(error, Unavailable | OutcomeUnknown | InFlight), (name, asked[name])
    await asyncio.to_thread(cluster.heal)
    assert await write("hung") == dict.fromkeys(workers, Outcome("done", replayed=True))


async def test_a_standby_gives_no_answers(cluster, cluster_url, stack):
    """It may be ahead of the synchronous one, which is the one that would be promoted."""
    await (await open_workers(cluster_url, stack))["asyncpg"].run(effect("first"))
    standby_url = cluster.standbys()[0].url.removesuffix("/postgres") + urlsplit(cluster_url).path

    def has_the_record():
        with contextlib.suppress(psycopg.Error):
            return query(standby_url, "TABLE onceward_records")

    await until(has_the_record, "the standby to catch up")
    # Patroni may leave the setting on a standby, which would hide the fault.
    query(standby_url, "ALTER SYSTEM SET synchronous_standby_names = ''")
    stack.callback(query, standby_url, "SELECT pg_reload_conf()")
    stack.callback(query, standby_url, "ALTER SYSTEM RESET synchronous_standby_names")
    query(standby_url, "SELECT pg_reload_conf()")
    await until(lambda: query(standby_url, "SHOW synchronous_standby_names") == [("",)], "the setting")
    for name in ("asyncpg", "psycopg"):
        misled = await open_worker(name, standby_url, stack)
        for key in ("k", "new"):
            with pytest.raises((Unavailable, OutcomeUnknown)):
                await misled.run(effect("again"), key=key)
