"""Random operations on several sessions leave the same rows protected as unprotected, or fail loudly."""

import random
from collections import Counter

import pytest
from sqlalchemy import delete, event, func, insert, select, update
from sqlalchemy.exc import DBAPIError

from onceward import SetupError
from tests.sqlalchemy.engines import Account, Note

SEEDS = 60
SESSIONS = 3
WEIGHTS = {
    "insert": 5,
    "add": 3,
    "update": 2,
    "delete": 1,
    "duplicate": 1,
    "read": 3,
    "bad read": 1,
    "savepoint": 3,
    "release": 2,
    "undo": 2,
    "commit": 4,
    "rollback": 1,
    "close": 2,
}
WRITES = ("insert", "add", "update", "delete", "duplicate")
ENDS = ("commit", "rollback", "close")


def sequence(seed, *, one_writer):
    """Sessions write rows of their own, so that none waits for another's lock when unprotected."""
    chance, steps, writer = random.Random(seed), [], None
    for _ in range(chance.randint(5, 45 if one_writer else 20)):
        who, (what,) = chance.randrange(SESSIONS), chance.choices(list(WEIGHTS), list(WEIGHTS.values()))
        if what in WRITES and one_writer:
            who = writer = who if writer is None else writer
        elif what in ENDS and who == writer:
            writer = None
        steps.append((who, what))
    return steps + [(who, chance.choice(ENDS)) for who in chance.sample(range(SESSIONS), SESSIONS)]


def perform(app, steps):
    """Gives the steps that the database refused."""
    sessions = [app.session() for _ in range(SESSIONS)]
    savepoints, refused = [[] for _ in sessions], []
    try:
        for number, (who, what) in enumerate(steps):
            try:
                step(sessions[who], savepoints[who], who, what, f"{who}-{number}")
            except DBAPIError:
                refused.append(number)
                if what == "savepoint" or not sessions[who].is_active:
                    step(sessions[who], savepoints[who], who, "rollback", "")
    finally:
        for session in sessions:
            session.close()
    return refused


def step(session, savepoints, who, what, name):
    if what == "insert":
        session.execute(insert(Note).values(name=name))
    elif what == "add":
        session.add(Note(name=name))
        session.flush()
    elif what == "update":
        session.execute(update(Account).where(Account.id == who).values(balance=Account.balance * 2 + 1))
    elif what == "delete":
        session.execute(delete(Note).where(Note.name == f"old {who}"))
    elif what == "duplicate":
        session.execute(insert(Account).values(id=who, balance=0, version=1))
    elif what == "read":
        session.scalar(select(func.count()).select_from(Note))
    elif what == "bad read":
        session.connection().exec_driver_sql("SELECT * FROM missing")
    elif what == "savepoint":
        savepoints.append(session.begin_nested())
    elif what == "undo" and savepoints:
        savepoints.pop().rollback()
    elif what == "release" and savepoints:
        try:
            savepoints.pop().commit()
        except DBAPIError:
            step(session, savepoints, who, "close", "")
            raise
    elif what in ENDS:
        savepoints.clear()
        getattr(session, what)()


def take_rows(app):
    """Gives the rows, and puts the first ones back."""
    with app.engine.begin() as conn:
        rows = (
            sorted(conn.scalars(select(Note.name))),
            sorted(conn.execute(select(Account.id, Account.balance))),
        )
        conn.execute(delete(Note))
        conn.execute(delete(Account))
        conn.execute(insert(Note), [{"name": f"old {who}"} for who in range(SESSIONS)])
        conn.execute(insert(Account), [{"id": who, "balance": 0, "version": 1} for who in range(SESSIONS)])
    return rows


def compare(app, *, one_writer):
    take_rows(app)
    untouched, verdicts = take_rows(app), Counter()
    for seed in range(SEEDS):
        steps = sequence(seed, one_writer=one_writer)
        expected = perform(app, steps), take_rows(app)
        try:
            refused = app.protected(lambda conn, steps=steps: perform(app, steps)).value
        except SetupError as error:
            assert "Two sessions" in str(error), seed
            assert take_rows(app) == untouched, seed
            verdicts["loud"] += 1
        else:
            assert (refused, take_rows(app)) == expected, seed
            verdicts["same"] += 1
    return verdicts


def begin_as_documented(engine):
    """SQLAlchemy's recipe for SQLite, without which savepoints do not work even unprotected."""
    engine.dispose()

    @event.listens_for(engine, "connect")
    def leave_begin_to_sqlalchemy(connection, record):
        connection.isolation_level = None
        connection.cursor().execute("PRAGMA journal_mode = WAL")

    @event.listens_for(engine, "before_cursor_execute")
    def begin_at_the_first_write(conn, cursor, sql, *_):
        if not sql.startswith("SELECT") and not vars(conn).get("begun"):
            vars(conn)["begun"] = True  # not in `info`, which protected sessions share
            cursor.execute("BEGIN")

    for ending in ("commit", "rollback"):
        event.listen(engine, ending, lambda conn: vars(conn).pop("begun", None))


async def test_sessions_that_write_one_at_a_time_always_agree(app):
    if app.database == "sqlite":
        await app.call(begin_as_documented, app.engine)
    assert await app.call(lambda: compare(app, one_writer=True)) == {"same": SEEDS}


@pytest.mark.databases("postgres", "mysql")  # unprotected, SQLite has one writer
async def test_interleaved_writers_agree_or_fail_loudly(app):
    verdicts = await app.call(lambda: compare(app, one_writer=False))
    assert verdicts["same"] > 5
    assert verdicts["loud"] > 5
