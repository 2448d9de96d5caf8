"""The helpers pass a protected endpoint and catch an unsafe one. Django's cases are in tests/django."""

import contextlib

import flask
import httpx
import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from onceward import Onceward
from onceward.sqlalchemy import use_connection
from onceward.testing import AsyncEndpoint, Endpoint
from onceward.web import fastapi as for_fastapi
from onceward.web import flask as for_flask

TRIALS = ["assert_survives_lost_answer", "assert_survives_race", "assert_survives_crash"]


class Shop:
    """`/pay` is protected, `/open` is not, and `/charge` calls a provider."""

    def __init__(self, engine):
        self.bind, self.once, self.charges = engine, Onceward(engine), []
        self.once.migrate()
        with engine.begin() as connection:
            connection.execute(text("CREATE TABLE payments (amount integer)"))

    def session(self):
        return Session(self.bind, join_transaction_mode="create_savepoint")

    def payments(self):
        with self.session() as session:
            return session.scalar(text("SELECT count(*) FROM payments"))

    def pay(self):
        with self.session() as session:
            session.execute(text("INSERT INTO payments VALUES (10)"))
            session.commit()
        return {"payments": self.payments()}

    def charge(self):
        self.charges.append(10)
        return {"charges": len(self.charges)}

    def caller(self):
        with self.session() as session:
            return session.scalar(text("SELECT 'ann'"))

    def fastapi(self, effects):
        app = FastAPI()
        idempotent = for_fastapi.Idempotency(app, self.once, scope=self.caller, effects=effects)
        app.post("/pay")(idempotent(lambda: self.pay()))
        app.post("/charge")(idempotent(lambda: self.charge()))
        app.post("/early", dependencies=[Depends(self.charge)])(idempotent(lambda: {"paid": True}))
        app.post("/open")(self.pay)
        return app

    def flask(self, effects):
        app = flask.Flask(__name__)
        idempotent = for_flask.Idempotency(app, self.once, scope=self.caller, effects=effects)
        app.post("/pay", endpoint="pay")(idempotent(lambda: self.pay()))
        app.post("/charge", endpoint="charge")(idempotent(lambda: self.charge()))
        app.post("/open", endpoint="open")(self.pay)
        return app


@pytest.fixture(params=["sqlite", "postgres"])
def engine(request):
    url = request.getfixturevalue(f"{request.param}_url")
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    yield engine
    engine.dispose()


@pytest.fixture
def shop(engine):
    return Shop(engine)


@pytest.fixture(params=["fastapi", "flask"])
def endpoint(request, shop):
    with contextlib.ExitStack() as stack:

        def make(path, count=shop.payments, effects="database"):
            app = getattr(shop, request.param)(effects)
            client = app.test_client() if request.param == "flask" else stack.enter_context(TestClient(app))
            return Endpoint(lambda key: client.post(path, headers={"Idempotency-Key": key}), count)

        yield make


def test_a_protected_endpoint_passes(endpoint, shop):
    pay = endpoint("/pay")
    for trial in TRIALS:
        getattr(pay, trial)()
    assert shop.payments() == 3


def test_they_pass_inside_a_transaction_that_the_test_rolls_back(endpoint, shop, engine):
    pay = endpoint("/pay")
    with engine.connect() as shop.bind, shop.bind.begin() as transaction:
        with use_connection(shop.once, shop.bind):
            for trial in TRIALS:
                getattr(pay, trial)()
        assert shop.payments() == 3
        transaction.rollback()
    shop.bind = engine
    assert (shop.payments(), list(shop.once.list_keys(scope="ann"))) == (0, [])


def test_an_unprotected_endpoint_fails_each(endpoint):
    unprotected = endpoint("/open")
    for trial in TRIALS:
        with pytest.raises(AssertionError, match="unprotected"):
            getattr(unprotected, trial)()


def test_a_call_that_no_rollback_undoes_needs_external_effects(endpoint, shop):
    with pytest.raises(AssertionError, match="A rollback does not undo this effect"):
        endpoint("/charge", lambda: len(shop.charges)).assert_survives_crash()
    external = endpoint("/charge", lambda: len(shop.charges), "external")
    for trial in TRIALS:
        getattr(external, trial)()


def test_mistakes_in_the_test_are_named(endpoint):
    with pytest.raises(AssertionError, match="must succeed, and got 404"):
        endpoint("/nowhere").assert_survives_lost_answer()
    with pytest.raises(AssertionError, match="One request left 0 effects"):
        endpoint("/pay", lambda: 0).assert_survives_lost_answer()
    with pytest.raises(TypeError, match="must give a count"):
        endpoint("/pay", list).assert_survives_crash()


@pytest.mark.parametrize("trial", TRIALS)
async def test_with_an_async_client(shop, trial):
    transport = httpx.ASGITransport(shop.fastapi("database"))
    async with httpx.AsyncClient(transport=transport, base_url="http://shop") as client:

        def run(path, count):
            endpoint = AsyncEndpoint(lambda key: client.post(path, headers={"Idempotency-Key": key}), count)
            return getattr(endpoint, trial)()

        await run("/pay", shop.payments)
        with pytest.raises(AssertionError, match="unprotected"):
            await run("/open", shop.payments)
        with pytest.raises(AssertionError, match="effects, not"):
            await run("/early", lambda: len(shop.charges))
