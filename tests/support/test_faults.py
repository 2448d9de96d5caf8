"""The fault tools do what other tests trust them to do."""

import signal
import sys

import httpx
import psycopg
import pytest

from tests.support.postgres import Postgres, query
from tests.support.processes import Process, accepts_connections, gunicorn, wait_until

WSGI_APP = "wsgiref.simple_server:demo_app"


@pytest.mark.parametrize(("cut", "rows"), [("cut_before", []), ("cut_after", [(1,)])])
def test_a_cut_around_commit_hides_the_outcome(postgres_url, proxy, cut, rows):
    query(postgres_url, "CREATE TABLE t (n int)")
    lossy = proxy(postgres_url)
    was_cut = getattr(lossy, cut)(b"COMMIT")
    with pytest.raises(psycopg.OperationalError), psycopg.connect(lossy.url) as connection:
        connection.execute("INSERT INTO t VALUES (1)")
        connection.commit()
    assert was_cut.is_set()
    assert query(lossy.url, "SELECT n FROM t") == rows


def test_a_black_hole_hides_a_close_until_it_heals(postgres_url, proxy):
    lossy = proxy(postgres_url)
    take_lock = "SELECT pg_try_advisory_lock(1)"
    with psycopg.connect(lossy.url, autocommit=True) as connection:
        connection.execute(take_lock)
        lossy.black_hole()
    assert query(postgres_url, take_lock) == [(False,)]
    lossy.heal()
    wait_until(lambda: query(postgres_url, take_lock) == [(True,)])


def test_a_stopped_proxy_refuses_until_it_starts(postgres_url, proxy):
    lossy = proxy(postgres_url)
    lossy.stop()
    assert not accepts_connections(lossy.port)
    lossy.start()
    assert query(lossy.url, "SELECT 1") == [(1,)]


def test_commits_survive_a_database_crash():
    with Postgres() as server:
        query(server.url, "CREATE TABLE t AS SELECT 1")
        server.crash()
        server.start()
        assert "automatic recovery" in server.process.output
        assert query(server.url, "TABLE t") == [(1,)]


def test_signals_reach_a_servers_workers(spawn):
    server = spawn(gunicorn(WSGI_APP))
    server.freeze()
    with pytest.raises(httpx.TimeoutException):
        httpx.get(server.url, timeout=0.2)
    server.thaw()
    assert httpx.get(server.url, timeout=30).status_code == 200
    server.kill()
    assert not accepts_connections(server.port)
    assert server.restart().terminate() == 0


def test_a_failed_start_shows_the_output(spawn):
    with pytest.raises(RuntimeError, match="no such setting"):
        spawn(Process([sys.executable, "-c", "raise SystemExit('no such ' + 'setting')"]))


def test_servers_die_with_a_killed_test_run(spawn, tmp_path):
    script = (
        "import time; from tests.support.processes import gunicorn\n"
        f"print(gunicorn({WSGI_APP!r}).start().port); time.sleep(60)"
    )
    run = spawn(Process([sys.executable, "-c", script], env={"TMPDIR": str(tmp_path)}, ready=lambda: True))
    port = int(wait_until(lambda: run.output.strip(), timeout_seconds=60))
    run.signal(signal.SIGKILL)
    wait_until(lambda: not accepts_connections(port))
