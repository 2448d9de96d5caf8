"""Habits of real applications that go round the session that a request was given."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sqlalchemy import event, func, insert, select, text
from sqlalchemy.orm import Session

from onceward import OutcomeUnknown, SetupError
from onceward.core.transaction import Transaction
from tests.sqlalchemy.engines import ENGINES, Account, App, Note
from tests.sqlalchemy.test_sessions import count

SYNC = ["pysqlite", "psycopg", "psycopg2", "pymysql"]
OWN_AUTOCOMMIT = {"sqlite": {"isolation_level": None}, "mysql": {"autocommit": True}}


@pytest.mark.parametrize("how", ["engine", "driver"])
async def test_an_autocommit_engines_writes_need_no_commit(package, url, how):
    arguments = OWN_AUTOCOMMIT.get(ENGINES[package][0]) if how == "driver" else None
    options = {"connect_args": arguments} if arguments else {"isolation_level": "AUTOCOMMIT"}
    async with App(package, url, **options) as app:
        await app.create_tables()

        def work(conn):
            with app.engine.connect() as own:
                own.execute(insert(Note).values(name="paid"))
                own.exec_driver_sql("BEGIN")
                own.execute(insert(Note).values(name="undone"))
                own.rollback()
                own.execute(insert(Note).values(name="paid too"))

        with pytest.raises(ValueError):
            await app.run(lambda conn: [work(conn), int("no")])
        assert await app.notes() == []
        await app.run(work)
        assert await app.notes() == ["paid", "paid too"]


async def test_a_session_that_reads_from_a_replica_may_commit(app):
    async with App(app.package, app.url) as replica:

        def work(conn, query):
            with Session(binds={Account: replica.engine, Note: app.engine}) as session:
                session.execute(query)
                session.add(Note(name="paid"))
                session.commit()

        with pytest.raises(SetupError, match="second engine"):  # a function unknown to Onceward may write
            await app.run(lambda conn: work(conn, select(func.sign(Account.balance))))
        await app.run(lambda conn: work(conn, select(Account)))
    assert await app.notes() == ["paid"]


@pytest.mark.parametrize("change", ["add", "modify"])
async def test_changes_left_in_an_older_session_fail_the_work(app, change):
    def scenario():
        with app.session() as session:
            session.add(Account(id=1, balance=100))
            session.commit()
            account = session.get(Account, 1)  # as by middleware, which commits after the answer

            def work(conn):
                session.add(Note(name="apart")) if change == "add" else setattr(account, "balance", 90)

            with pytest.raises(SetupError, match="uncommitted changes"):
                app.protected(work)

    await app.call(scenario)
    assert await app.keys() == []


async def test_an_older_sessions_own_changes_are_left_alone(app):
    def scenario():
        with app.session() as session:
            count(session)
            session.add(Note(name="job started"))
            for _ in range(2):
                app.protected(lambda conn: app.note("paid"), "k")
            session.commit()

    await app.call(scenario)
    assert await app.notes() == ["job started", "paid"]


@pytest.mark.databases("postgres")
async def test_listeners_of_checkout_see_the_tenant_that_authentication_found(app):
    tenant, out = contextvars.ContextVar("tenant", default=None), []

    @event.listens_for(app.engine, "checkout")
    def choose_tenant(connection, record, proxy):
        out.append(record.info)
        if tenant.get():
            connection.cursor().execute(f"SET app.tenant = '{tenant.get()}'")

    event.listen(app.engine, "checkin", lambda connection, record: out.pop())

    def work(name):
        known = tenant.set(name)
        with app.session() as session:
            seen = session.scalar(text("SELECT current_setting('app.tenant', true)"))
            session.commit()
        tenant.reset(known)
        return seen

    for name in ("ann", "bob"):
        assert (await app.run(lambda conn, name=name: work(name))).value == name
    assert out == []


@pytest.mark.parametrize("driver", SYNC)
async def test_work_given_to_an_executor_commits_with_the_key(request, driver):
    async with App(driver, request.getfixturevalue(f"{ENGINES[driver][0]}_url")) as app:
        await app.create_tables()
        with ThreadPoolExecutor(1) as executor:
            with pytest.raises(ValueError):
                await app.run(lambda conn: [executor.submit(app.note, "apart").result(), int("no")])
            await app.run(lambda conn: executor.submit(app.note, "paid").result())
            executor.submit(app.note, "later").result()
        assert await app.notes() == ["later", "paid"]


@pytest.mark.parametrize("began", ["before", "during"])
@pytest.mark.parametrize("commits", [True, False])
async def test_a_task_that_meets_the_commit_waits_for_its_outcome(app, monkeypatch, began, commits):
    sessions, followers, commit = [], [], Transaction.commit
    started = threading.Event()

    def follow_up():
        with sessions[0] as session:
            session.add(Note(name="receipt"))
            started.set()
            session.commit()

    async def commit_slowly(transaction):
        if app.is_async:
            followers.append(asyncio.create_task(app.call(follow_up), context=contexts[0]))
            await asyncio.sleep(0.1)
        else:
            followers.append(threading.Thread(target=contexts[0].run, args=(quietly,)))
            followers[0].start()
            started.wait()
            followers[0].join(0.1)
        if not commits:
            raise ConnectionError("Scripted failure")
        await commit(transaction)

    def quietly():
        with suppress(SetupError):
            follow_up()

    def work(conn):
        app.note("paid")
        sessions.append(app.session())
        if began == "before":
            count(sessions[0])
        contexts.append(contextvars.copy_context())

    contexts = []
    monkeypatch.setattr(Transaction, "commit", commit_slowly)
    with suppress(OutcomeUnknown):
        await app.run(work)
    with suppress(SetupError):
        await (followers[0] if app.is_async else asyncio.to_thread(followers[0].join))
    assert await app.notes() == (["paid", "receipt"] if commits else [])


@pytest.mark.databases("postgres")
async def test_a_rollback_is_not_skipped_for_the_links_own_autocommit(app):
    app.engine.dialect.skip_autocommit_rollback = True

    def work(conn):
        with app.engine.connect() as own:
            own.execute(insert(Note).values(name="undone"))
            own.rollback()
            own.execute(insert(Note).values(name="paid"))
            own.commit()

    await app.run(work)
    assert await app.notes() == ["paid"]


@pytest.mark.databases("postgres", "mysql")
async def test_a_session_does_not_go_on_without_the_locks_that_it_took(app):
    def scenario():
        with app.session() as session:
            app.protected(lambda conn: len(session.scalars(select(Account).with_for_update()).all()))
            with pytest.raises(SetupError, match="is over"):
                session.execute(insert(Note).values(name="unlocked"))
            session.rollback()
            session.execute(insert(Note).values(name="afresh"))
            session.commit()

    await app.call(scenario)
    assert await app.notes() == ["afresh"]
