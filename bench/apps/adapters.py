"""One transfer in each framework, with the stack in STACK, protected if PROTECTED is set.

The handler sends three statements as text, and authentication is a constant. Under `-login`, that is
a query through the handler's own session. Under `-orm` it is too, and the handler works on mapped objects.
"""

import contextlib
import os
from typing import Annotated

from sqlalchemy import BigInteger, create_engine, make_url, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from bench.apps.asgi import POOL_SIZE, move_money, pool_options

STACK, PROTECTED = os.environ["STACK"], bool(os.environ["PROTECTED"])
URL = os.environ["DATABASE_URL"]
LOGIN = STACK.endswith(("-login", "-orm"))
# Onceward leaves one connection of an engine to the rest of the application.
POOLING = {"pool_size": POOL_SIZE + 1, "max_overflow": 0}

CALLER = text("SELECT id FROM accounts WHERE id = '1'")
DEBIT = text("UPDATE accounts SET balance = balance - :amount WHERE id = :from AND balance >= :amount")
CREDIT = text("UPDATE accounts SET balance = balance + :amount WHERE id = :to")
RECORD = text("INSERT INTO transfers (source, target, amount) VALUES (:from, :to, :amount) RETURNING id")


def url_for(driver):
    return make_url(URL).set(drivername=f"postgresql+{driver}")


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[str] = mapped_column(primary_key=True)
    balance: Mapped[int] = mapped_column(BigInteger)


class Transfer(Base):
    __tablename__ = "transfers"
    id: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    source: Mapped[str]
    target: Mapped[str]
    amount: Mapped[int] = mapped_column(BigInteger)


def transfer_objects(session, order):
    source, target = (session.get(Account, order[end], with_for_update=True) for end in ("from", "to"))
    source.balance -= order["amount"]
    target.balance += order["amount"]
    session.add(made := Transfer(source=source.id, target=target.id, amount=order["amount"]))
    session.flush()
    answer = {"id": made.id, **order}
    session.commit()
    return answer


def transfer_text(session, order):
    """Funds are never short in the benchmark."""
    session.execute(DEBIT, order)
    session.execute(CREDIT, order)
    transfer_id = session.scalar(RECORD, order)
    session.commit()
    return {"id": transfer_id, **order}


transfer = transfer_objects if STACK.endswith("-orm") else transfer_text


def flask_app():
    from flask import Flask, g, request
    from flask_sqlalchemy import SQLAlchemy

    app = Flask(__name__)
    app.config.update(SQLALCHEMY_DATABASE_URI=url_for("psycopg"), SQLALCHEMY_ENGINE_OPTIONS=POOLING)
    db = SQLAlchemy(app)

    @app.before_request
    def authenticate():
        g.caller = db.session.scalar(CALLER) if LOGIN else "bench"

    def view():
        return transfer(db.session, request.json), 201

    if PROTECTED:
        from onceward import Onceward
        from onceward.web.flask import Idempotency

        with app.app_context():
            once = Onceward(db.engine)
        once.migrate()
        view = Idempotency(app, once, scope=lambda: g.caller, effects="database")(view)
    app.post("/transfers")(view)
    return app


async def constant_caller():
    return "bench"


def on_asyncpg(Depends):
    import asyncpg

    pool = asyncpg.create_pool(URL, **pool_options())

    async def endpoint(order: dict, _: Annotated[str, Depends(constant_caller)]):
        return {"id": await move_money(pool, order), **order}

    return pool, constant_caller, endpoint


def on_async_engine(Depends):
    from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

    engine = create_async_engine(url_for("asyncpg"), **POOLING)

    async def get_session():
        async with AsyncSession(engine) as session:
            yield session

    async def login(session: Annotated[AsyncSession, Depends(get_session)]):
        return await session.scalar(CALLER)

    caller = login if LOGIN else constant_caller

    async def endpoint(
        order: dict,
        session: Annotated[AsyncSession, Depends(get_session)],
        _: Annotated[str, Depends(caller)],
    ):
        return await session.run_sync(transfer, order)

    return engine, caller, endpoint


def on_sync_engine(Depends):
    from sqlalchemy.orm import Session

    # An unprotected request holds its connection between threads, so it needs one for each client.
    engine = create_engine(url_for("psycopg"), pool_size=80 if LOGIN else POOL_SIZE + 1, max_overflow=0)

    def get_session():
        with Session(engine) as session:
            yield session

    def login(session: Annotated[Session, Depends(get_session)]):
        return session.scalar(CALLER)

    caller = login if LOGIN else constant_caller

    def endpoint(
        order: dict, session: Annotated[Session, Depends(get_session)], _: Annotated[str, Depends(caller)]
    ):
        return transfer(session, order)

    return engine, caller, endpoint


def fastapi_app():
    from fastapi import Depends, FastAPI

    kind = STACK.split("-")[1]
    db, caller, endpoint = {"asyncpg": on_asyncpg, "async": on_async_engine, "sync": on_sync_engine}[kind](
        Depends
    )

    @contextlib.asynccontextmanager
    async def lifespan(app):
        if kind == "asyncpg":
            await db
        if PROTECTED and (migrating := once.migrate()):
            await migrating
        yield

    app = FastAPI(lifespan=lifespan)
    if PROTECTED:
        from onceward import AsyncOnceward, Onceward
        from onceward.web.fastapi import Idempotency

        once = (Onceward if kind == "sync" else AsyncOnceward)(db)
        endpoint = Idempotency(app, once, scope=caller, effects="database")(endpoint)
    app.post("/transfers", status_code=201)(endpoint)
    return app
