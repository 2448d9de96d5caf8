"""What the conformance suite does not ask of the claim for distributed engines."""

import psycopg
import pytest

from onceward import AsyncOnceward, InFlight, Item, Onceward, Outcome, OutcomeUnknown, Unavailable
from onceward.core.runner import run_sync
from tests.databases.engines import KEY, Engine, effect, holding


@pytest.fixture
def server(postgres_url):
    engine = Engine(postgres_url, "index")
    engine.query("CREATE TABLE effects (name text)")
    return engine


@pytest.fixture
def once(server):
    with server.once() as once:
        once.migrate()
        yield once


def set_default(server, setting):
    server.query(f"ALTER DATABASE {server.url.rpartition('/')[2]} SET {setting}")


def claim_functions(server):
    return server.query("SELECT proname FROM pg_proc WHERE proname LIKE 'onceward%'")


def test_a_key_is_held_with_no_advisory_lock_or_function(once, server):
    with holding(once), server.once() as other:
        locks = server.query(
            "SELECT locktype FROM pg_locks JOIN pg_stat_activity USING (pid) "
            "WHERE datname = current_database()"
        )
        assert ("transactionid",) in locks and ("advisory",) not in locks
        with pytest.raises(InFlight):
            other.run(effect("copy"), **KEY, wait=0)
    assert claim_functions(server) == []


def test_a_commit_that_the_work_forces_publishes_no_claim(once, server):
    with pytest.raises(Exception, match="ended"):
        once.run(lambda connection: connection.execute("COMMIT") and None, **KEY)
    assert server.query("SELECT * FROM onceward_records") == []


def test_a_record_cannot_commit_in_a_later_transaction_than_its_claim(once, server):
    def restart(connection):
        effect("lost")(connection)
        connection.execute("ROLLBACK AND CHAIN")

    with pytest.raises(Exception, match="ended"):
        once.run(restart, **KEY)
    assert server.query("SELECT * FROM onceward_records") == []


def test_the_work_keeps_its_own_timeouts(server):
    set_default(server, "statement_timeout = '77s'")
    names = ("statement_timeout", "lock_timeout", "enable_seqscan")
    with server.once(lock_timeout=3) as once:
        once.migrate()
        seen = once.run(lambda conn: [conn.execute(f"SHOW {name}").fetchone()[0] for name in names], **KEY)
    assert seen.value == ["77s", "3s", "on"]


def test_one_busy_key_among_a_thousand_leaves_the_batch(once, server):
    items = [Item(**KEY | {"key": number}) for number in range(1000)]
    with holding(once, key=617), server.once() as other:
        results = other.run_batch(lambda connection, due: [None] * len(due), items)
    assert isinstance(results.pop(617), InFlight)
    assert results == [Outcome(None, replayed=False)] * 999


def test_every_unique_key_of_a_table_with_scopes_begins_with_the_scope(once, server):
    definitions = server.query(
        "SELECT indexdef FROM pg_indexes JOIN information_schema.columns ON table_name = tablename "
        "WHERE column_name = 'scope' AND indexdef LIKE 'CREATE UNIQUE%'"
    )
    assert len(definitions) >= 2
    assert all("(scope, " in definition for (definition,) in definitions)


@pytest.mark.parametrize(
    "version",
    ["CockroachDB CCL v25.2.0 (x86_64-pc-linux-gnu)", "PostgreSQL 15.12-YB-2025.1.0.0-b0 on x86_64"],
)
def test_an_engine_is_known_by_its_version(server, version):
    """PostgreSQL stands in for it, so this shows the choice and not that the engine accepts the SQL."""
    server.query(f"CREATE FUNCTION public.version() RETURNS text LANGUAGE sql AS $$ SELECT '{version}' $$")
    set_default(server, "search_path = public, pg_catalog")

    def table_locks(connection):
        sql = "SELECT 1 FROM pg_locks WHERE relation = 'onceward_turnstile'::regclass"
        return connection.execute(sql).fetchall()

    with Onceward(server.url, isolation="serializable") as once:
        once.migrate()
        assert once.run(table_locks, **KEY).value == []
    assert claim_functions(server) == []


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_process_that_did_not_migrate_finds_the_index_claim_itself(once, server, driver):
    async def work(connection):
        with pytest.raises(LookupError):
            async with other.transaction() as inner:
                await inner.execute("INSERT INTO effects VALUES ('undone')")
                raise LookupError
        await connection.execute("INSERT INTO effects VALUES ('kept')")

    async with AsyncOnceward(server.url.replace("://", f"+{driver}://")) as other:
        assert [(await other.run(work, **KEY)).replayed for _ in range(2)] == [False, True]
    assert server.query("SELECT name FROM effects") == [("kept",)]


def test_processes_with_different_claims_still_have_one_effect(server):
    with Onceward(server.url) as advisory, server.once() as by_index:
        advisory.migrate()
        with holding(advisory) as holder:
            assert by_index.run(effect("index"), **KEY) == Outcome("index", replayed=False)
        assert holder.result() == Outcome("index", replayed=True)
    assert server.query("SELECT name FROM effects") == [("index",)]


def fail_commits(server, code, times):
    server.query(
        f"""CREATE SEQUENCE commits;
        CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('commits') <= {times} THEN RAISE SQLSTATE '{code}'; END IF;
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER fail AFTER INSERT ON effects INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION fail()"""
    )


@pytest.mark.parametrize("code", ["40001", "40P01"])
def test_a_commit_that_must_be_retried_is(once, server, code):
    fail_commits(server, code, 3)
    assert once.run(effect("once"), **KEY) == Outcome("once", replayed=False)
    assert server.query("SELECT name, last_value FROM effects, commits") == [("once", 4)]


@pytest.mark.parametrize("code", ["40003", "XX000", "57014", "08006"])
def test_an_ambiguous_commit_is_reported_and_never_run_again_blindly(once, server, code):
    fail_commits(server, code, 1)
    with pytest.raises(OutcomeUnknown):
        once.atomic(effect("unknown"))
    assert server.query("SELECT last_value FROM commits") == [(1,)]


def test_an_ambiguous_statement_before_the_commit_has_committed_nothing(once):
    with pytest.raises(Unavailable) as raised:
        once.run(lambda connection: connection.execute("DO $$ BEGIN RAISE SQLSTATE '40003'; END $$"), **KEY)
    assert isinstance(raised.value.__cause__, psycopg.errors.StatementCompletionUnknown)


@pytest.mark.parametrize(
    "statement", ["SELECT * FROM effects FOR UPDATE", "INSERT INTO effects VALUES ('a')"]
)
def test_the_claims_own_writes_are_not_taken_for_the_handlers(once, statement):
    def work(connection):
        connection.execute(statement)
        return run_sync(once._current().wrote())

    assert once.run(work, **KEY).value is statement.startswith("INSERT")
