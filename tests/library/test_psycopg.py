"""Onceward's pipeline and prepared statements share a connection with psycopg's own."""

import psycopg
import pytest
from psycopg_pool import ConnectionPool

from onceward import Onceward
from tests.support.postgres import query


@pytest.fixture
def url(postgres_url):
    once = Onceward(postgres_url)
    once.migrate()
    once.close()
    query(postgres_url, "CREATE TABLE effects (name text PRIMARY KEY)")
    return postgres_url


@pytest.fixture
def once(url):
    with ConnectionPool(url, min_size=1) as pool:
        yield Onceward(pool)


def run(once, work, key):
    return once.run(work, key=key, scope="alice", operation="pay")


def insert(name):
    def work(conn):
        conn.execute("INSERT INTO effects VALUES (%s)", [name])

    return work


def effects(url):
    return sorted(name for (name,) in query(url, "SELECT name FROM effects"))


def test_a_pool_may_discard_everything_between_uses(url):
    def reset(conn):
        conn.execute("DISCARD ALL", prepare=False)

    with ConnectionPool(url, min_size=16, reset=reset, kwargs={"autocommit": True}) as pool:
        pool.wait()
        once = Onceward(pool)
        for number in range(40):
            run(once, insert(str(number)), number)
    assert len(effects(url)) == 40


@pytest.mark.parametrize("replayed", [False, True])
def test_a_key_can_be_claimed_inside_the_applications_pipeline(once, url, replayed):
    if replayed:
        run(once, insert("inner"), "inner")

    def work(conn):
        with conn.pipeline():
            insert("before")(conn)
            inner = run(once, insert("inner"), "inner")
            insert("after")(conn)
        return inner.replayed

    assert run(once, work, "outer").value is replayed
    assert effects(url) == ["after", "before", "inner"]


def test_a_statement_that_a_failed_pipeline_never_prepared_still_runs(once, url):
    def fails(conn):
        with conn.pipeline():
            conn.execute("SELECT 1 / (SELECT count(*) - 5 FROM effects, pg_sleep(0.05))")
            insert("never")(conn)

    for number in range(5):  # psycopg prepares the sixth
        run(once, insert(str(number)), number)
    with pytest.raises(psycopg.errors.DivisionByZero):
        run(once, fails, "fails")
    run(once, insert("later"), "later")
    assert "later" in effects(url)


def test_work_runs_once_though_psycopg_has_yet_to_drop_its_statements(once):
    runs = []

    def drops(conn):
        conn.execute("SELECT 1", prepare=True)
        with conn.pipeline():
            conn.execute("DROP TABLE IF EXISTS scratch")

    def counted(conn):
        runs.append(conn.execute("SELECT 2").fetchone())

    run(once, drops, "drops")
    run(once, counted, "counted")
    assert len(runs) == 1
