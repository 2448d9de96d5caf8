"""/metrics, read by Prometheus's own parser."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from onceward.web import COUNTERS, GAUGES
from tests.ledger.served import locked, sql, together
from tests.support.processes import free_port, wait_until


def scrape(server):
    """On a new connection each time, so that any worker may answer."""
    answer = httpx.get(f"{server.url}/metrics", timeout=30, trust_env=False, verify=False).raise_for_status()
    assert answer.headers["content-type"].startswith("text/plain; version=0.0.4")
    values = {}
    for family in text_string_to_metric_families(answer.text):
        (sample,) = family.samples
        name = family.name.removeprefix("onceward_")
        assert (family.type, sample.labels) == ("counter" if name in COUNTERS else "gauge", {})
        assert family.documentation
        values[name] = sample.value
    return values


def outcomes(server):
    values = scrape(server)
    return values["runs"], values["replays"], values["mismatches"]


def test_every_signal_is_there(db, serve, tenant):
    server = serve("--db", db, "--webhook", f"http://127.0.0.1:{free_port()}")
    client = tenant(db, server.url, A=500, B=200)
    assert [client.transfer(amount, key="k").status_code for amount in (1, 1, 1, 2)] == [201, 201, 201, 422]
    values = scrape(server)
    assert set(values) == {*COUNTERS, *GAUGES, "database_up"}
    assert (values["database_up"], values["outbox_backlog"]) == (1, 1)
    assert outcomes(server) == (1, 2, 1)


def test_a_refused_copy_is_counted_once(postgres_url, serve, tenant):
    holder, other = (serve("--db", postgres_url, "--wait", "100ms") for _ in range(2))
    client = tenant(postgres_url, holder.url, A=500, B=200)
    waiting = (
        "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock' "
        "AND query_start < now() - interval '600 ms'"  # by now it has left its batch, and keeps its key
    )
    with ThreadPoolExecutor(1) as threads, locked(postgres_url, client, "A"):
        threads.submit(client.transfer, key="k")
        wait_until(lambda: sql(postgres_url, waiting))
        assert client.transfer(key="k", at=other.url).status_code == 409
    assert scrape(other)["in_flight"] == 1


def test_counters_cover_every_worker_and_outlive_them(sqlite_url, serve, tenant):
    server = serve("--db", sqlite_url, "--workers", 2)
    client = tenant(sqlite_url, server.url)
    client.headers["Connection"] = "close"
    client.open("A", 500)
    client.open("B", 200)

    first, second = server.spawned()
    for total, (serving, other) in enumerate([(first, second), (second, first)], 1):
        other.suspend()
        wait_until(lambda other=other: other.status() == psutil.STATUS_STOPPED)
        for amount in (1, 1, 2):
            client.transfer(amount, key=str(serving.pid))
        wait_until(lambda total=total: outcomes(server) == (total,) * 3)
        other.resume()

    first.kill()
    second.terminate()
    psutil.wait_procs([first, second], timeout=30)
    assert outcomes(server) == (2, 2, 2)
    client.transfer()
    wait_until(lambda: outcomes(server) == (3, 2, 2))
    assert server.terminate() == 0
    assert "Traceback" not in server.output


def test_counters_are_served_through_an_outage(postgres_url, proxy, serve, tenant):
    database = proxy(postgres_url)
    server = serve("--db", database.url)
    tenant(postgres_url, server.url, A=500, B=200).transfer()

    for begin, end in [(database.black_hole, database.heal), (database.stop, database.start)]:
        begin()
        wait_until(lambda: scrape(server)["database_up"] == 0)
        for values in together([lambda: scrape(server)] * 10):
            assert set(values) == {*COUNTERS, "database_up"}
            assert values["runs"] == 1
        end()
        wait_until(lambda: scrape(server)["database_up"] == 1)


def test_scrapes_do_not_each_ask_the_database(sqlite_url, serve, tenant):
    server = serve("--db", sqlite_url)
    tenant(sqlite_url, server.url, A=500, B=200).transfer()
    sql(sqlite_url, "UPDATE onceward_records SET expires_at_ms = 1")  # too late for the write's own purge
    wait_until(lambda: scrape(server)["purge_lag_seconds"] > 0)
    # The lag grows by the millisecond, so each reading gives another value.
    started_s = time.monotonic()
    readings = {scrape(server)["purge_lag_seconds"] for _ in range(30)}
    assert len(readings) <= 2 + (time.monotonic() - started_s) / 2
