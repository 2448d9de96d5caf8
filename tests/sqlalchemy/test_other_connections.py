from contextlib import contextmanager, suppress

import pytest
from sqlalchemy import Engine, create_engine, select
from sqlalchemy.ext.asyncio import AsyncConnection
from sqlalchemy.orm import Session

from onceward import AsyncOnceward, Onceward, SetupError
from onceward.sqlalchemy import other_databases, use_connection
from tests.sqlalchemy.engines import App, Base, Note
from tests.sqlalchemy.test_random_sequences import begin_as_documented
from tests.sqlalchemy.test_sessions import add, count


@pytest.fixture
async def second(app, tmp_path):
    async with App(
        "aiosqlite" if app.is_async else "pysqlite", f"sqlite:///{tmp_path / 'second.db'}"
    ) as second:
        await second.call(Base.metadata.create_all, second.engine)
        yield second


async def test_a_second_engine_may_be_read_but_not_written_unless_allowed(app, second):
    def work(conn):
        app.note("ours")
        with second.session() as session:
            count(session)
        with suppress(SetupError):
            second.note("theirs")

    with pytest.raises(SetupError, match="second engine"):
        await app.run(work)
    assert await app.notes() == await second.notes() == await app.keys() == []
    with other_databases(second.given_engine):
        await app.run(work)
    assert (await app.notes(), await second.notes()) == (["ours"], ["theirs"])


async def test_a_second_engines_earlier_writes_cannot_be_committed(app, second):
    def scenario():
        with second.session() as session:
            add(session, "theirs")
            with pytest.raises(SetupError, match="second engine"):
                app.protected(lambda conn: session.commit())

    await app.call(scenario)
    assert await second.notes() == await app.keys() == []


@pytest.mark.parametrize("commits_inside", [False, True])
async def test_a_session_older_than_the_claim_never_commits_apart_from_the_key(app, commits_inside):
    def scenario():
        with app.session() as session:
            count(session)

            def work(conn):
                add(session, "apart")
                if commits_inside:
                    session.commit()

            with pytest.raises(SetupError, match="before the key was claimed"):
                app.protected(work)
            session.commit()

    await app.call(scenario)
    assert await app.notes() == await app.keys() == []


@contextmanager
def rolled_back_afterwards(app, mode):
    with app.engine.connect() as conn:
        conn.begin()
        given = AsyncConnection(app.given_engine, conn) if app.is_async else conn
        with Session(conn, join_transaction_mode=mode) as session, use_connection(app.once, given):
            yield session
        conn.rollback()


@pytest.mark.parametrize("mode", ["create_savepoint", "conditional_savepoint"])
async def test_a_session_rolled_back_after_each_test_takes_the_keys_with_it(app, mode):
    def one_test():
        with rolled_back_afterwards(app, mode) as session:
            session.add(Note(name="set-up"))
            session.commit()
            count(session)

            def work(conn):
                session.add(Note(name="paid"))
                session.commit()
                if mode == "create_savepoint":
                    add(session, "undone")
                    session.rollback()
                app.note("by another session")
                return count(session)

            assert [tuple(vars_of(app.protected(work, "k"))) for _ in range(2)] == [(3, False), (3, True)]
            with pytest.raises(ValueError):
                app.protected(
                    lambda conn: [add(session, "failed"), session.commit(), count(session), int("no")]
                )
            session.commit()
            assert sorted(session.scalars(select(Note.name))) == ["by another session", "paid", "set-up"]

    def vars_of(outcome):
        return outcome.value, outcome.replayed

    if app.database == "sqlite":
        await app.call(begin_as_documented, app.engine)
    for _ in range(2):
        await app.call(one_test)
    assert await app.notes() == await app.keys() == []
    assert not (await app.run(lambda conn: None, "k")).replayed


def test_an_unprotected_engine_dispatches_no_connection_events(sqlite_url):
    engine = create_engine(sqlite_url)
    Onceward(engine)
    assert not (engine._has_events or Engine._has_events)


def test_a_database_in_memory_works():
    engine = create_engine("sqlite://")
    once = Onceward(engine)
    once.migrate()
    outcomes = [once.run(lambda conn: 1, scope="alice", operation="pay", key="k") for _ in range(2)]
    assert [outcome.replayed for outcome in outcomes] == [False, True]
    engine.dispose()


def test_the_wrong_kind_of_database_is_named(sqlite_url):
    with pytest.raises(SetupError, match="Pass it to Onceward"):
        AsyncOnceward(create_engine(sqlite_url))
    with pytest.raises(SetupError, match="Pass it to AsyncOnceward"):
        Onceward("mysql+aiomysql://app@localhost/app")
    with pytest.raises(SetupError, match="malformed") as refusal:
        Onceward("mysql://app:hunter2@localhost:port/app")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.databases("postgres")
async def test_a_sqlalchemy_that_went_round_the_pool_would_fail_loudly(app, monkeypatch):
    monkeypatch.setattr(Engine, "raw_connection", lambda engine: engine.pool.connect_apart())
    with pytest.raises(SetupError, match="apart from the key"):
        await app.run(lambda conn: app.note("apart"))
    assert await app.notes() == await app.keys() == []
