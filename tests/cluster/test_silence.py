"""One side stops answering, and its socket stays open."""

import asyncio
import contextlib
import sys
import time

import pytest

from onceward import InFlight, Unavailable
from tests.cluster.vanishing import WAYS
from tests.cluster.workers import on_each, open_workers
from tests.http import django_pairs
from tests.http.site import Intent, Site
from tests.library.drivers import effect
from tests.support.postgres import query
from tests.support.processes import Process, wait_until

PROMISED_SECONDS = 30


async def test_the_key_of_a_vanished_worker_comes_free(postgres_url, stack, spawn, proxy):
    worker = (await open_workers(postgres_url, stack))["asyncpg-url"]
    wire = proxy(postgres_url)
    urls = {"frozen": postgres_url, "partitioned": wire.url}
    holders = {
        name: spawn(Process([sys.executable, "-m", "tests.cluster.vanishing", url, name], ready=lambda: True))
        for name, url in urls.items()
    }
    holding = "FROM pg_stat_activity WHERE query LIKE 'SELECT ''ready%' AND datname = current_database()"
    while query(postgres_url, f"SELECT count(*) {holding}") != [(len(urls) * (len(WAYS) + 1),)]:
        assert all(holder.running for holder in holders.values())
        await asyncio.sleep(0.05)
    holders["frozen"].freeze()
    wire.black_hole()
    vanished = time.monotonic()

    async def seconds_until_free(key):
        with pytest.raises(InFlight):
            await worker.run(effect(key), key=key, wait=0)
        while (waited := time.monotonic() - vanished) < PROMISED_SECONDS:
            try:
                await worker.run(effect(key), key=key, wait=0)
            except InFlight:
                await asyncio.sleep(0.5)
            else:
                break
        return round(waited, 1)

    keys = [f"{name}-{way.__name__}" for name in urls for way in WAYS]
    waits = dict(zip(keys, await asyncio.gather(*map(seconds_until_free, keys)), strict=True))
    print(waits)
    assert max(waits.values()) < PROMISED_SECONDS
    for _ in range(2):  # a holder is judged by its own claim_timeout, not by that of whoever asks
        with pytest.raises(InFlight):
            await worker.run(effect("thief"), key="frozen-patient", wait=0.5)
    holders["frozen"].thaw()
    wire.heal()
    assert await worker.effects() == sorted(keys)


async def test_a_slow_statement_is_waited_for_and_a_silent_server_is_not(postgres_url, stack, proxy):
    wire = proxy(postgres_url)
    direct = await open_workers(postgres_url, stack)
    remote = await open_workers(wire.url, stack)
    await on_each(remote, lambda name, worker: worker.sql("SELECT 1"))

    def sleep(workers, prefix, seconds):
        return on_each(
            workers,
            lambda name, worker: worker.run(
                lambda sql: sql(f"SELECT '{prefix}' FROM pg_sleep({seconds})"), key=prefix + name
            ),
        )

    async def fall_silent():
        sleeping = "FROM pg_stat_activity WHERE query LIKE 'SELECT ''remote%' AND wait_event = 'PgSleep'"
        while query(postgres_url, f"SELECT count(*) {sleeping}")[0][0] < len(remote):
            await asyncio.sleep(0.05)
        wire.black_hole()

    try:
        slow, lost, _ = await asyncio.gather(
            sleep(direct, "direct", 11), sleep(remote, "remote", 600), fall_silent()
        )
    finally:
        wire.heal()
    assert all(not outcome.replayed for outcome in slow.values())
    assert {type(error) for error in lost.values()} == {Unavailable}


def test_django_does_not_hang_in_a_commit(postgres_url, tmp_path):
    (pair,) = (pair for pair in django_pairs.PAIRS if pair.name == "django-plain-postgres")
    with contextlib.ExitStack() as stack:
        site = Site(pair, postgres_url, tmp_path, stack)
        intent = Intent(site)
        with intent.held(to=site.second) as answer:
            site.proxy.black_hole()
        refusal = answer.result(timeout=PROMISED_SECONDS)
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
        site.proxy.heal()
        wait_until(lambda: intent.send(to=site.second).status_code == 201, what="the retry to succeed")
        assert intent.effects == 1
