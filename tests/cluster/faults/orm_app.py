"""An ordinary FastAPI and SQLAlchemy application with the transfer service's two routes."""

import os
import uuid
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException
from pydantic import BaseModel, Field
from sqlalchemy import BigInteger, create_engine, select
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from onceward import AsyncOnceward, Onceward, Preconditions
from onceward.web.fastapi import Idempotency
from tests.cluster.workers import FOR_ANY, FOR_LIBPQ, for_sqlalchemy

SIGNER = Preconditions([b"a secret for the fault suite alone"])
CLAIM_TIMEOUT_SECONDS = 3  # so that a frozen or partitioned worker sometimes loses its claims


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[str] = mapped_column(primary_key=True)
    balance: Mapped[int] = mapped_column(BigInteger)
    version: Mapped[int]


class Transfer(Base):
    __tablename__ = "transfers"
    id: Mapped[str] = mapped_column(primary_key=True)
    source: Mapped[str]
    target: Mapped[str]
    amount: Mapped[int]


class Pair(BaseModel):
    source: str = Field(alias="from")
    target: str = Field(alias="to")


class Order(Pair):
    amount: int


def caller(authorization: Annotated[str, Header()]):
    return authorization


Caller = Annotated[str, Depends(caller)]
Token = Annotated[str | None, Header(alias="Transfer-Precondition")]


def accounts_of(pair):
    return select(Account).where(Account.id.in_([pair.source, pair.target])).order_by(Account.id)


def token_for(rows, user):
    return {"token": SIGNER.token({row.id: row.version for row in rows}, scope=user, purpose="transfer")}


def move(session, order, user, token):
    accounts = {account.id: account for account in session.scalars(accounts_of(order).with_for_update())}
    if token:
        versions = {name: account.version for name, account in accounts.items()}
        SIGNER.check_token(token, versions, scope=user, purpose="transfer")
    if accounts[order.source].balance < order.amount:
        raise HTTPException(402, f"Insufficient funds ({uuid.uuid4()})")  # a second run would show
    for name, change in ((order.source, -order.amount), (order.target, order.amount)):
        accounts[name].balance += change
        accounts[name].version += 1
    answer = {"id": uuid.uuid4().hex, **order.model_dump()}
    session.add(Transfer(**answer))
    session.commit()
    return answer


def engine_url(driver, url):
    return for_sqlalchemy(url + FOR_ANY if driver == "asyncpg" else url + FOR_LIBPQ).replace(
        ":", f"+{driver}:", 1
    )


def create_tables(url):
    engine = create_engine(engine_url("psycopg", url))
    Base.metadata.create_all(engine)
    Onceward(engine).migrate()
    engine.dispose()


def sync_app():
    engine = create_engine(engine_url("psycopg", os.environ["ONCEWARD_DB"]))
    app, once = FastAPI(), Onceward(engine, claim_timeout=CLAIM_TIMEOUT_SECONDS)
    idempotent = Idempotency(app, once, scope=caller, effects="database", required=False)

    def open_session():
        with Session(engine) as session:
            yield session

    @app.post("/transfers", status_code=201)
    @idempotent
    def transfer(
        order: Order, user: Caller, session: Annotated[Session, Depends(open_session)], token: Token = None
    ):
        return move(session, order, user, token)

    @app.post("/transfer-preconditions")
    def precondition(pair: Pair, user: Caller):
        return once.atomic(lambda conn: token_for(conn.execute(accounts_of(pair)), user), read_only=True)

    return app


def async_app():
    engine = create_async_engine(engine_url("asyncpg", os.environ["ONCEWARD_DB"]))
    app, once = FastAPI(), AsyncOnceward(engine, claim_timeout=CLAIM_TIMEOUT_SECONDS)
    idempotent = Idempotency(app, once, scope=caller, effects="database", required=False)

    async def open_session():
        async with AsyncSession(engine) as session:
            yield session

    @app.post("/transfers", status_code=201)
    @idempotent
    async def transfer(
        order: Order,
        user: Caller,
        session: Annotated[AsyncSession, Depends(open_session)],
        token: Token = None,
    ):
        return await session.run_sync(move, order, user, token)

    @app.post("/transfer-preconditions")
    async def precondition(pair: Pair, user: Caller):
        async def read(conn):
            return token_for(await conn.execute(accounts_of(pair)), user)

        return await once.atomic(read, read_only=True)

    return app
