import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sqlalchemy import event, func, insert, select, text, update
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.orm import Session, scoped_session, sessionmaker
from sqlalchemy.util import greenlet_spawn

from onceward import SetupError
from tests.sqlalchemy.engines import Account, App, Note

servers = pytest.mark.databases("postgres", "mysql")
postgres = pytest.mark.databases("postgres")


def add(target, name):
    target.execute(insert(Note).values(name=name))


def count(target):
    return target.scalar(select(func.count()).select_from(Note))


async def test_a_sessions_commit_is_real_only_with_the_key(app):
    def work(conn):
        app.note("first")
        raise ValueError

    with pytest.raises(ValueError):
        await app.run(work, "k")
    assert await app.notes() == await app.keys() == []
    await app.run(lambda conn: app.note("second"), "k")
    await app.run(lambda conn: app.note("third"), "k")
    assert (await app.notes(), await app.keys()) == (["second"], ["k"])


async def test_closing_a_reader_erases_nothing(app):
    def work(conn):
        with app.session() as reader:
            count(reader)
            add(conn, "given")
            app.note("own")
            app.done(app.once.outbox.emit("paid", {}))
            count(reader)

    await app.run(work)
    assert await app.notes() == ["given", "own"]
    assert await app.column(text("SELECT count(*) FROM onceward_outbox")) == [1]


async def test_an_event_is_undone_with_the_writes_that_it_reports(app):
    def work(conn):
        with app.session() as session:
            add(session, "undone")
            app.done(app.once.outbox.emit("paid", {}))
            session.rollback()

    await app.run(work)
    assert await app.column(text("SELECT count(*) FROM onceward_outbox")) == [0]


async def test_a_session_goes_on_after_a_constraint_refuses_it(app):
    def work(conn):
        app.note("first")
        with app.session() as session:
            session.add_all([Note(name="undone"), Note(name="first")])
            with pytest.raises(IntegrityError):
                session.commit()
            session.rollback()
            session.add(Note(name="second"))
            session.commit()

    await app.run(work, "k")
    assert (await app.notes(), await app.keys()) == (["first", "second"], ["k"])


async def test_a_session_on_the_given_connection_needs_no_commit(app):
    def work(conn):
        with Session(conn) as session:
            session.add(Note(name="flushed"))
            session.flush()

    await app.run(work)
    assert await app.notes() == ["flushed"]


@pytest.mark.parametrize("ending", ["rollback", "close"])
async def test_a_rollback_beneath_another_sessions_commit_fails_even_if_swallowed(app, ending):
    def work(conn):
        with app.session() as session, suppress(SetupError):
            add(session, "beneath")
            app.note("above")
            getattr(session, ending)()

    with pytest.raises(SetupError, match="Two sessions"):
        await app.run(work)
    assert await app.notes() == await app.keys() == []


async def test_a_write_that_would_see_another_sessions_uncommitted_rows_fails(app):
    def work(conn):
        with app.session() as first, app.session() as second:
            add(first, "unseen")
            second.execute(update(Note).values(name="seen"))

    with pytest.raises(SetupError, match="Two sessions"):
        await app.run(work)


@pytest.mark.parametrize("flushed", [False, True])
async def test_changes_left_for_a_later_commit_fail_the_work(app, flushed):
    session = app.session()

    def work(conn):
        session.add(Note(name="late"))
        if flushed:
            session.flush()

    with pytest.raises(SetupError, match="uncommitted"):
        await app.run(work)
    await app.call(session.close)
    assert await app.notes() == await app.keys() == []


async def test_a_session_that_outlives_the_work_gets_its_own_connection(app):
    with_session = app.session()
    await app.run(lambda conn: count(with_session))

    def afterwards():
        with with_session as session:
            add(session, "undone")
            session.rollback()
            add(session, "later")
            session.commit()

    await app.call(afterwards)
    assert await app.notes() == ["later"]
    assert app.engine.pool.checkedout() == 0


async def test_work_that_goes_on_after_a_rollback_commits_nothing(app):
    contexts = []

    def work(conn):
        contexts.append(contextvars.copy_context())
        raise ValueError

    with pytest.raises(ValueError):
        await app.run(work)

    async def straggle():
        await app.call(app.note, "late")

    with pytest.raises(SetupError, match="is over"):
        await asyncio.create_task(straggle(), context=contexts[0])
    assert await app.notes() == []


async def test_sessions_in_concurrent_tasks_or_threads_take_turns(app):
    def read():
        with app.session() as session:
            return [count(session) for _ in range(5)]

    def write():
        for number in range(10):
            app.note(f"n{number}")

    async def gather():
        await asyncio.gather(*map(greenlet_spawn, (read, write, read, read)))

    def work(conn):
        if app.is_async:
            return app.done(gather())
        with ThreadPoolExecutor(4) as threads:
            for each in [
                threads.submit(contextvars.copy_context().run, f) for f in (read, write, read, read)
            ]:
                each.result()
        return None

    await app.run(work)
    assert len(await app.notes()) == 10


@pytest.mark.parametrize("statement", ["COMMIT", " /* why */ commit;", "SELECT 1; COMMIT", "END"])
async def test_sql_cannot_end_the_transaction(app, statement):
    def work(conn):
        with app.session() as session, suppress(SetupError):
            add(session, "early")
            session.execute(text(statement))

    with pytest.raises(SetupError, match="ended"):
        await app.run(work)
    assert await app.notes() == []


@pytest.mark.databases("mysql")
async def test_ddl_that_would_commit_is_refused(app):
    def work(conn):
        add(conn, "early")
        conn.execute(text("CREATE TABLE more (id integer)"))

    with pytest.raises(SetupError, match="ended"):
        await app.run(work)
    assert await app.notes() == []


@pytest.mark.databases("sqlite")
async def test_a_conflict_clause_that_rolls_back_leaves_no_later_write(app):
    def work(conn):
        app.note("first")
        with app.session() as session, suppress(IntegrityError):
            session.execute(text("INSERT OR ROLLBACK INTO notes VALUES ('first')"))
        app.note("second")

    with pytest.raises(SetupError, match="ended"):
        await app.run(work)
    assert await app.notes() == []


async def test_raw_and_autocommit_connections_join(app):
    def work(conn):
        raw = app.engine.raw_connection()
        for name, end in (("raw", raw.commit), ("undone", raw.rollback)):
            cursor = raw.cursor()
            cursor.execute(f"INSERT INTO notes VALUES ('{name}')")
            cursor.close()
            end()
        raw.close()
        with app.engine.execution_options(isolation_level="AUTOCOMMIT").connect() as each:
            add(each, "auto")
            with pytest.raises(IntegrityError):
                add(each, "auto")
            add(each, "auto again")
        if not failed:
            raise ValueError

    failed = False
    with pytest.raises(ValueError):
        await app.run(work)
    assert await app.notes() == []
    failed = True
    await app.run(work)
    assert await app.notes() == ["auto", "auto again", "raw"]


@pytest.mark.parametrize("level", ["AUTOCOMMIT", "SERIALIZABLE"])
async def test_the_engines_own_isolation_level_keeps_the_promise_and_survives(app, level):
    async with App(app.package, app.url, isolation_level=level, pool_size=1, max_overflow=0) as own:

        def work(conn):
            own.note("undone")
            if app.database == "postgres" and level == "SERIALIZABLE":
                assert conn.scalar(text("SHOW transaction_isolation")) == "serializable"
            raise ValueError

        with pytest.raises(ValueError):
            await own.run(work)

        def afterwards():
            with own.engine.connect() as conn:
                add(conn, "uncommitted")

        await own.call(afterwards)
    assert await app.notes() == ["uncommitted"] * (level == "AUTOCOMMIT")


@servers
async def test_a_stricter_isolation_level_than_the_transactions_is_refused(app):
    def work(conn):
        with app.session() as session:
            session.connection(execution_options={"isolation_level": "SERIALIZABLE"})

    with pytest.raises(SetupError, match="isolation="):
        await app.run(work)
    await app.run(work, once=app.onceward(isolation="serializable"))


async def test_the_engine_still_joins_after_dispose(app):
    await app.call(app.engine.dispose)

    def work(conn):
        app.note("undone")
        raise ValueError

    with pytest.raises(ValueError):
        await app.run(work)
    assert await app.notes() == []


async def test_a_streamed_result_survives_another_sessions_commits(app):
    def work(conn):
        conn.execute(insert(Account), [{"id": id, "balance": 0, "version": 1} for id in range(120)])
        with app.session() as reader:
            for id in reader.scalars(select(Account.id).execution_options(yield_per=7)):
                app.note(f"n{id}")

    await app.run(work)
    assert len(await app.notes()) == 120


@postgres
@pytest.mark.parametrize("shape", ["commits", "savepoints"])
async def test_long_loops_keep_few_savepoints_open(app, shape):
    def work(conn):
        with app.session() as session:
            for number in range(200):
                if shape == "commits":
                    add(session, f"n{number}")
                    session.commit()
                else:
                    with session.begin_nested():
                        add(session, f"n{number}")
            session.commit()
        # Each open savepoint that has written holds a lock on its own transaction id.
        return conn.scalar(
            text("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'transactionid'")
        )

    assert (await app.run(work)).value < 20
    assert len(await app.notes()) == 200


@postgres
async def test_a_function_that_writes_is_undone_by_a_rollback(app):
    def work(conn):
        conn.execute(
            text(
                "CREATE FUNCTION jot(text) RETURNS int LANGUAGE sql "
                "AS 'INSERT INTO notes VALUES ($1) RETURNING 1'"
            )
        )
        with app.session() as session:
            session.scalar(select(func.jot("undone")))
            session.rollback()
            session.scalar(select(func.jot("kept")))
            session.commit()

    await app.run(work)
    assert await app.notes() == ["kept"]


@postgres
async def test_a_value_that_the_driver_refuses_spoils_nothing(app):
    def work(conn):
        with app.session() as session:
            add(session, "kept")
            with pytest.raises(DBAPIError):
                session.execute(text("SELECT CAST(:value AS integer)"), {"value": object()})
            session.commit()

    await app.run(work)
    assert await app.notes() == ["kept"]


@servers
async def test_a_swallowed_deadlock_runs_the_work_again(app):
    rows = [{"id": id, "balance": 0, "version": 1} for id in (1, 2)]
    await app.run(lambda conn: conn.execute(insert(Account), rows) and None)
    locked = {1: threading.Event(), 2: threading.Event()}

    def crossing(first, second):
        def work(conn):
            app.note(f"from {first}")
            with app.session() as session, suppress(DBAPIError):
                session.execute(update(Account).filter_by(id=first).values(balance=Account.balance + 1))
                locked[first].set()
                app.done(asyncio.to_thread(locked[second].wait, 60)) if app.is_async else locked[second].wait(
                    60
                )
                session.execute(update(Account).filter_by(id=second).values(balance=Account.balance + 1))
                session.commit()

        return app.run(work)

    await asyncio.gather(crossing(1, 2), crossing(2, 1))
    assert (await app.column(select(Account.balance)), await app.notes()) == ([2, 2], ["from 1", "from 2"])


async def test_blocks_and_inner_runs_undo_the_sessions_inside_them(app):
    def inner(name, fails):
        def work(conn):
            add(conn, f"{name} given")
            app.note(f"{name} own")
            if fails:
                raise ValueError

        return work

    def work(conn):
        with app.session() as session:
            add(session, "outer")
            app.protected(inner("kept", False), "kept")
            with pytest.raises(ValueError):
                app.protected(inner("undone", True), "undone")
            session.commit()

    await app.run(work, "outer")
    assert (await app.notes(), await app.keys()) == (["kept given", "kept own", "outer"], ["kept", "outer"])


async def test_a_session_whose_writes_a_block_undid_cannot_commit(app):
    def work(conn):
        with app.session() as session:
            with pytest.raises(ValueError):
                app.protected(lambda conn: add(session, "undone") or int("no"))
            session.commit()

    with pytest.raises(SetupError, match="rolled back"):
        await app.run(work)


async def test_listeners_of_begin_run_for_each_session(app):
    @event.listens_for(app.engine, "begin")
    def begin(conn):
        conn.exec_driver_sql("BEGIN" if app.database == "sqlite" else "SELECT 1")
        begun.append(conn)

    begun = []
    await app.run(lambda conn: app.note("first"))
    assert len(begun) == 2


async def test_a_scoped_session_forgets_an_attempt_that_rolled_back(app):
    sessions = scoped_session(sessionmaker(app.engine, expire_on_commit=False), lambda: 0)

    def work(conn):
        account = sessions.get(Account, 1)
        held.append(account)
        account.balance += 5
        sessions.commit()
        if len(held) == 1:
            raise ValueError

    def twice():
        with app.session() as session, session.begin():
            session.add(Account(id=1, balance=0))
        with pytest.raises(ValueError):
            app.protected(work)
        app.protected(work)
        sessions.remove()

    held = []
    await app.call(twice)
    assert await app.column(select(Account.balance)) == [5]
