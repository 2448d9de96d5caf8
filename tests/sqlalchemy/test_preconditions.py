import asyncio
import uuid
from contextlib import nullcontext

import pytest
from sqlalchemy import Integer, String, create_engine, delete, select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Session, mapped_column

from onceward import PreconditionFailed, PreconditionRequired, SetupError
from onceward.core.tokens import Preconditions
from onceward.sqlalchemy import RowPreconditions
from tests.sqlalchemy.engines import Account, App, Note

ALICE = RowPreconditions(Preconditions([b"secret"]), scope="alice")


def opened(app, *ids):
    with app.session() as session:
        accounts = [Account(id=id, balance=100) for id in ids]
        session.add_all(accounts)
        session.commit()
        return ALICE.token(accounts, purpose="transfer"), ALICE.etag(accounts[0])


@pytest.mark.parametrize("kind", ["token", "etag", "token without a change"])
async def test_of_many_requests_with_one_precondition_one_wins(app, kind):
    token, etag = await app.call(opened, app, 1, 2)
    before = await app.column(select(Account.version).filter_by(id=1))
    processes = [app.onceward(lock_timeout=60) for _ in range(2)]

    def transfer(ids):
        def work(conn):
            with app.session() as session:
                accounts = [session.get(Account, id) for id in ids]
                if kind == "etag":
                    ALICE.check_etag(session, etag, session.get(Account, 1))
                else:
                    ALICE.check_token(session, token, accounts, purpose="transfer")
                if kind != "token without a change":
                    session.get(Account, 1).balance -= 10
                session.commit()

        return work

    runs = [app.run(transfer([(1, 2), (2, 1)][n % 2]), once=processes[n % 2]) for n in range(10)]
    results = await asyncio.gather(*runs, return_exceptions=True)
    assert sorted(type(result).__name__ for result in results) == ["Outcome"] + ["PreconditionFailed"] * 9
    assert await app.column(select(Account.version).filter_by(id=1)) == [before[0] + 1]
    assert await app.column(select(Account.balance)) == [100 if kind == "token without a change" else 90, 100]


@pytest.mark.databases("sqlite")
async def test_refusals(app):
    def scenario():
        token, etag = opened(app, 1)
        with app.session() as session:
            account = session.get(Account, 1)
            with pytest.raises(PreconditionRequired):
                ALICE.check_etag(session, None, account)
            with pytest.raises(PreconditionFailed):
                ALICE.check_etag(session, "*", None)
            with pytest.raises(PreconditionFailed):
                ALICE.check_token(session, token, [account], purpose="close")
            assert not session.dirty
            with pytest.raises(SetupError, match="stored ORM object"):
                ALICE.etag(Account(id=5))
            session.add(note := Note(name="unversioned"))
            session.flush()
            with pytest.raises(SetupError, match="version_id_col"):
                ALICE.etag(note)
            account.balance = 0
            with pytest.raises(SetupError, match="unsent changes"):
                ALICE.check_etag(session, etag, account)
            session.rollback()
            with app.engine.begin() as conn:
                conn.execute(delete(Account))
            with pytest.raises(PreconditionFailed, match="no longer exists"):
                ALICE.check_token(session, token, [account], purpose="transfer")
        assert opened(app, 1) != (token, etag)

    await app.call(scenario)


async def test_an_async_session_awaits_the_check(sqlite_url):
    async with App("aiosqlite", sqlite_url) as app:
        await app.create_tables()
        _, etag = await app.call(opened, app, 1)

        async def work(conn):
            async with AsyncSession(app.given_engine) as session:
                await ALICE.check_etag(session, etag, await session.get(Account, 1))
                await session.commit()

        await app.once.atomic(work)
        with pytest.raises(PreconditionFailed):
            await app.once.atomic(work)


@pytest.mark.parametrize(
    ("key", "options", "refused"),
    [
        (lambda: mapped_column(String, primary_key=True), {}, True),
        (lambda: mapped_column(Integer, primary_key=True), {}, True),
        (lambda: mapped_column(Integer, primary_key=True), {"sqlite_autoincrement": True}, False),
        (lambda: mapped_column(String, primary_key=True, default=lambda: str(uuid.uuid4())), {}, False),
    ],
)
def test_versions_that_start_at_one_need_ids_that_never_return(key, options, refused):
    class Base(DeclarativeBase):
        pass

    class Seat(Base):
        __tablename__, __table_args__ = "seats", options
        id = key()
        version = mapped_column(Integer)
        __mapper_args__ = {"version_id_col": version}  # noqa: RUF012

    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add(seat := Seat(id="1") if refused else Seat())
        session.flush()
        with pytest.raises(SetupError, match="next_version") if refused else nullcontext():
            assert ALICE.etag(seat)
    engine.dispose()
