"""Where MySQL and MariaDB behave unlike the other databases."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy
from sqlalchemy.exc import OperationalError

from onceward import Item, Onceward, Outcome, ResultNotStorable, SetupError, Unavailable
from onceward.db.mysql import commits_implicitly
from tests.databases.engines import KEY, Engine, effect, execute, holding
from tests.support.processes import wait_until


@pytest.fixture
def server(mysql_url):
    server = Engine(mysql_url)
    server.run_script(
        "ALTER DATABASE CHARACTER SET latin1 COLLATE latin1_swedish_ci;"
        "CREATE TABLE effects (name varchar(100));"
        "CREATE TABLE counters (id integer PRIMARY KEY, amount integer);"
        "INSERT INTO counters VALUES (1, 0), (2, 0)"
    )
    with server.once() as once:
        once.migrate()
    return server


@pytest.fixture
def once(server):
    with server.once(lock_timeout=1) as once:
        yield once


@contextmanager
def one_connection(server, **connect_args):
    url = server.url.replace("mysql://", "mysql+pymysql://")
    engine = sqlalchemy.create_engine(url, pool_size=1, max_overflow=0, connect_args=connect_args)
    try:
        yield engine
    finally:
        engine.dispose()


def held(server):
    """The effects, and how many records there are."""
    names = sorted(name for (name,) in server.query("SELECT name FROM effects"))
    return names, server.query("SELECT count(*) FROM onceward_records")[0][0]


def raise_counter(connection, number):
    execute(connection, f"UPDATE counters SET amount = amount + 1 WHERE id = {number}")


def test_keys_that_a_collation_would_confuse_are_separate(once):
    names = ["e", "E", "e ", "e  ", "é", "e\u0301", "ss", "ß", "😀", "😁", "?", "1", "01", "1.0"]
    items = [Item(**KEY | {field: name}) for field in KEY for name in names]
    for replayed in (False, True):
        results = once.run_batch(lambda connection, due: [[i.scope, i.operation, i.key] for i in due], items)
        assert results == [Outcome([i.scope, i.operation, i.key], replayed) for i in items]
    assert [key.key for key in once.list_keys(scope="s", key="e")] == ["e"]
    assert once.erase_scope("e") == 1


@pytest.mark.parametrize(("charset", "fit", "unfit"), [("utf8", "é", "😀"), ("latin1", "e", "ж")])
def test_a_connection_that_cannot_carry_a_key_is_refused(server, charset, fit, unfit):
    with one_connection(server, charset=charset) as engine:
        once = Onceward(engine)
        with pytest.raises(SetupError, match="utf8mb4"):
            once.run(effect("no"), **KEY | {"key": unfit})
        assert [once.run(effect("yes"), **KEY | {"key": fit}).replayed for _ in range(2)] == [False, True]
    assert held(server) == (["yes"], 1)


def test_a_lock_timeout_undoes_the_whole_attempt_and_not_only_its_statement(once, server):
    def work(connection):
        effect("half")(connection)
        raise_counter(connection, 1)

    with server.connect_mysql() as blocker:
        blocker.cursor().execute("SELECT * FROM counters FOR UPDATE")
        with pytest.raises(Unavailable, match="locked"):
            once.run(work, **KEY)
    assert not once.run(effect("whole"), **KEY).replayed
    assert held(server) == (["whole"], 1)


def test_waiters_do_not_deadlock_when_the_holder_rolls_back(once, server):
    with server.once(wait=60) as first, server.once(wait=60) as second, ThreadPoolExecutor(2) as pool:
        with holding(once, lambda connection: 1 / 0):
            waiters = [pool.submit(each.run, effect("waiter"), **KEY) for each in (first, second)]
            wait_until(lambda: first._store.counts["waits"] and second._store.counts["waits"])
        assert sorted(waiter.result().replayed for waiter in waiters) == [False, True]
        assert first._store.counts["retries"] == second._store.counts["retries"] == 0
    assert held(server) == (["waiter"], 1)


@pytest.mark.parametrize("isolation", ["repeatable-read", "serializable"])
def test_a_held_key_locks_no_gap_that_its_neighbours_need(server, isolation):
    with server.once(isolation=isolation, lock_timeout=1) as once, holding(once, key="b"):
        for key in "ac":
            once.run(effect(key), **KEY | {"key": key})
    assert held(server) == (["a", "c", "holder"], 3)


def test_a_swallowed_deadlock_does_not_commit_what_came_after_it(server):
    locked = {1: threading.Event(), 2: threading.Event()}

    def cross(first, second):
        def work(connection):
            effect(first)(connection)
            raise_counter(connection, first)
            locked[first].set()
            assert locked[second].wait(60)
            with suppress(OperationalError):
                raise_counter(connection, second)

        return once.run(work, **KEY | {"key": first})

    with server.once(lock_timeout=60) as once, ThreadPoolExecutor(2) as pool:
        list(pool.map(cross, (1, 2), (2, 1)))
    assert held(server) == (["1", "2"], 2)
    assert server.query("SELECT amount FROM counters") == [(2,), (2,)]


def test_a_statement_that_would_commit_the_effect_alone_is_refused(once, server):
    def work(connection):
        effect("early")(connection)
        execute(connection, "TRUNCATE counters")

    with pytest.raises(SetupError):
        once.run(work, **KEY)
    assert held(server) == ([], 0)


@pytest.mark.parametrize("ending", ["ROLLBACK", "COMMIT"])
def test_a_transaction_that_a_procedure_ended_gets_no_record(once, server, ending):
    server.query(f"CREATE PROCEDURE finish() {ending}")

    def work(connection):
        execute(connection, "CALL finish()")
        effect("late")(connection)

    with pytest.raises(SetupError, match="ended"):
        once.run(work, **KEY)
    assert held(server) == ([], 0)


STATEMENTS = [
    "create table made (a integer)",
    "  /* why */ -- and\n# how\n\tDROP TABLE IF EXISTS absent",
    "/*!50000 TRUNCATE counters */",
    "/*! CREATE */ VIEW seen AS SELECT 1",
    "CREATE INDEX amounts ON counters (amount)",
    "ALTER TABLE counters COMMENT 'x'",
    "ANALYZE TABLE counters",
    "LOCK TABLES counters READ",
    "BEGIN",
    "START TRANSACTION",
    "COMMIT AND CHAIN",
    "SET autocommit = 1",
    "SET @@autocommit := TRUE",
    "SET @a = 1, LOCAL autocommit = 'ON'",
    "SET autocommit = 0",
    "SET @autocommit = 1",
    "CREATE TEMPORARY TABLE scratch (a integer)",
    "DROP TEMPORARY TABLE IF EXISTS absent",
    "SELECT 'TRUNCATE counters' /* COMMIT */",
    "/* DROP TABLE counters */ SELECT 1",
    "UPDATE counters SET amount = 1",
    "SAVEPOINT mine",
]


def test_the_statements_refused_are_those_that_the_server_commits_on(server):
    for number, statement in enumerate(STATEMENTS):
        with server.connect_mysql() as connection:
            connection.cursor().execute(f"INSERT INTO effects VALUES ('{number}')")
            connection.cursor().execute(statement)
            connection.rollback()
        assert commits_implicitly(statement) is (str(number) in held(server)[0]), statement


@pytest.mark.parametrize("fails", [False, True])
def test_a_pooled_connection_goes_back_as_it_came(server, fails):
    def session():
        with engine.connect() as connection:
            variables = "@@wait_timeout, @@innodb_lock_wait_timeout, @@lock_wait_timeout, @@autocommit"
            return execute(connection, f"SELECT CONNECTION_ID(), RELEASE_ALL_LOCKS(), {variables}")

    with one_connection(server, init_command="SET wait_timeout = 777") as engine:
        once, before = Onceward(engine), session()
        once.migrate()
        for _ in range(2):
            with suppress(ZeroDivisionError):
                once.run(lambda connection: 1 / (not fails), **KEY)
            assert session() == before


def test_a_killed_session_frees_its_key_and_commits_nothing(once, server):
    def killed(connection):
        effect("killed")(connection)
        server.query(f"KILL {execute(connection, 'SELECT CONNECTION_ID()')[0][0]}")
        effect("killed")(connection)

    with pytest.raises(Unavailable):
        once.run(killed, **KEY)
    once.run(effect("retried"), **KEY, wait=60)
    assert held(server) == (["retried"], 1)


def test_databases_on_one_server_do_not_hold_each_others_keys(once, mysql):
    with mysql.database() as url, Onceward(url) as neighbour, holding(once):
        neighbour.migrate()
        assert neighbour.run(lambda connection: 1, **KEY, wait=0) == Outcome(1, replayed=False)


def test_an_answer_beyond_the_servers_packets_is_refused_by_name(server, request):
    most = 4 << 20
    server.query(f"SET GLOBAL max_allowed_packet = {most}")
    request.addfinalizer(lambda: server.query("SET GLOBAL max_allowed_packet = DEFAULT"))
    with server.once(max_result_bytes=most) as once:
        with pytest.raises(ResultNotStorable, match="max_allowed_packet"):
            once.run(lambda connection: effect("lost")(connection) + "'" * (most // 2), **KEY)
        assert held(server) == ([], 0)
        items = [Item(**KEY | {"key": number}) for number in range(most // 900_000 + 1)]
        results = once.run_batch(lambda connection, due: ["'" * 900_000] * len(due), items)
    assert results == [Outcome("'" * 900_000, replayed=False)] * len(items)


def test_the_sessions_time_zone_does_not_move_expiry(server):
    with one_connection(server, init_command="SET time_zone = '+13:00'") as engine:
        once = Onceward(engine, retention=timedelta(hours=1))
        once.run(effect("first"), **KEY)
        assert abs(once.look_up(**KEY).completed_at - datetime.now(UTC)) < timedelta(minutes=10)


def test_a_server_that_became_a_replica_is_unavailable(server):
    user = server.url.rpartition("/")[2]
    server.run_script(f"CREATE USER {user}@'127.0.0.1'; GRANT ALL ON {user}.* TO {user}@'127.0.0.1'")
    with Onceward(server.url.replace("root@", f"{user}@")) as once:
        server.query("SET GLOBAL read_only = 1")
        try:
            with pytest.raises(Unavailable):
                once.run(effect("lost"), **KEY)
        finally:
            server.query("SET GLOBAL read_only = 0")
        once.run(effect("kept"), **KEY, wait=60)
    assert held(server) == (["kept"], 1)
