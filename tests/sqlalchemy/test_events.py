"""An event shares the fate of the session that it was meant for, and of no other."""

import asyncio
from contextlib import suppress

import pytest
from sqlalchemy import event, insert, select, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.horizontal_shard import ShardedSession
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only

from tests.sqlalchemy.engines import Note


def rolled_back_before_a_flush(app, conn, session, emit):
    session.add(Note(name="order"))
    emit()
    session.rollback()


def closed_before_a_flush(app, conn, session, emit):
    session.add(Note(name="order"))
    emit()


def refused_at_the_commit(app, conn, session, emit):
    session.add(Note(name="taken"))
    emit()
    with pytest.raises(IntegrityError):
        session.commit()


def announced_between_a_read_and_a_refused_write(app, conn, session, emit):
    session.get(Note, "order")
    emit()
    session.add(Note(name="taken"))
    with pytest.raises(IntegrityError):
        session.commit()


def in_a_savepoint_that_fails(app, conn, session, emit):
    with suppress(ValueError), session.begin_nested():
        session.add(Note(name="order"))
        emit()
        raise ValueError
    session.commit()


def first_in_each_transaction_of_a_loop(app, conn, session, emit):
    for name in ("order", "taken"):
        with suppress(IntegrityError), session.begin():
            emit()
            session.add(Note(name=name))


def committed_later(app, conn, session, emit):
    order = Note()
    session.add(order)
    emit()
    order.name = "order"  # so the event must not flush it
    session.commit()


def after_the_commit_and_before_another_write_fails(app, conn, session, emit):
    session.add(order := Note(name="order"))
    session.commit()
    assert order.name
    emit()
    session.add(Note(name="taken"))
    with pytest.raises(IntegrityError):
        session.commit()


def in_a_listener_after_the_commit(app, conn, session, emit):
    event.listen(session, "after_commit", lambda session: emit())
    with session.begin():
        session.add(Note(name="order"))


def beside_a_reader_that_locks(app, conn, session, emit):
    app.note("order")
    session.get(Note, "taken", with_for_update=True)
    emit()
    session.scalars(select(Note)).all()


def before_a_reader_ends_and_another_session_writes(app, conn, session, emit):
    session.get(Note, "order")
    emit()
    session.rollback()
    app.note("order")


def in_inner_work_that_writes_by_itself(app, conn, session, emit):
    def inner(conn):
        conn.execute(insert(Note).values(name="order"))
        emit()

    session.add(Note(name="dropped"))
    app.protected(inner)
    session.rollback()


GONE = [
    rolled_back_before_a_flush,
    closed_before_a_flush,
    refused_at_the_commit,
    announced_between_a_read_and_a_refused_write,
    in_a_savepoint_that_fails,
]
KEPT = [
    first_in_each_transaction_of_a_loop,
    committed_later,
    after_the_commit_and_before_another_write_fails,
    in_a_listener_after_the_commit,
    beside_a_reader_that_locks,
    before_a_reader_ends_and_another_session_writes,
    in_inner_work_that_writes_by_itself,
]


async def outcome_of(app, case):
    def reset():
        with app.engine.begin() as conn:
            conn.execute(text("DELETE FROM onceward_outbox"))
            conn.execute(text("DELETE FROM notes"))
        app.note("taken")

    def work(conn):
        with app.session() as session:
            case(app, conn, session, lambda: app.done(app.once.outbox.emit("ordered")))

    await app.call(reset)
    await app.run(work)
    return (await app.notes()).count("order"), len(await app.column(text("SELECT seq FROM onceward_outbox")))


async def test_there_is_an_event_exactly_when_there_is_an_order(app):
    found = {case.__name__: await outcome_of(app, case) for case in GONE + KEPT}
    assert found == {case.__name__: (0, 0) if case in GONE else (1, 1) for case in GONE + KEPT}


@pytest.mark.databases("postgres")
async def test_events_outlast_a_reader_however_often_it_locks(app):
    for times in range(1, 10):

        def case(app, conn, session, emit, times=times):
            for _ in range(times):
                session.execute(select(Note).with_for_update())
                emit()
            session.execute(select(Note))

        assert await outcome_of(app, case) == (0, times)


async def test_an_event_may_come_from_a_flush_or_a_session_on_the_given_connection(app):
    def from_a_flush(app, conn, session, emit):
        event.listen(session, "after_flush", lambda *_: emit())
        session.add(Note(name="order"))
        session.commit()

    def on_the_connection(app, conn, session, emit):
        with Session(conn, join_transaction_mode="create_savepoint") as own:
            for name, end in (("undone", own.rollback), ("order", own.commit)):
                own.add(Note(name=name))
                emit()
                end()

    def beside_shards(app, conn, session, emit):
        choosers = {f"{name}_chooser": lambda *_, **__: ["one"] for name in ("shard", "identity", "execute")}
        with ShardedSession(shards={"one": app.engine}, **choosers) as sharded:
            sharded.get(Note, "order")
            app.note("order")
            emit()

    for case in (from_a_flush, on_the_connection, beside_shards):
        assert await outcome_of(app, case) == (1, 1), case.__name__


@pytest.mark.databases("postgres")
async def test_sessions_that_read_side_by_side_do_not_disturb_an_event(app):
    def read():
        for _ in range(20):
            with app.session() as reader:
                reader.get(Note, "order")

    def case(app, conn, session, emit):
        async def together():
            await asyncio.gather(
                app.call(read), app.call(read), app.call(lambda: [emit() for _ in range(20)])
            )

        await_only(together()) if app.is_async else asyncio.run(together())

    assert await outcome_of(app, case) == (0, 20)
