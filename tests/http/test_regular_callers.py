"""Credentials that have authenticated before let the key be claimed early, and never decide anything else."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from functools import partial

import flask
import pytest
from fastapi import FastAPI, HTTPException, Request
from fastapi.testclient import TestClient
from sqlalchemy import text

from onceward import Onceward
from onceward.web import fastapi as for_fastapi
from onceward.web import flask as for_flask
from tests.http.shop import note, open_shop
from tests.support.processes import wait_until

HELD = text("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()")
NOTHING = text("SELECT 0")


class Bank:
    """The token is a gateway's, and X-User says for whom it speaks."""

    def __init__(self, shop, framework, once=None, probe=HELD):
        self.shop, self.probe, self.held_early = shop, probe, []
        self.while_authenticating = self.while_paying = lambda: None
        once = once or shop.once
        if framework == "fastapi":
            app = FastAPI()

            def scope(request: Request):
                return self.authenticate(request.headers, lambda status: throw(HTTPException(status)))

            idempotent = for_fastapi.Idempotency(app, once, scope=scope, effects="database", wait=0)
            self._client = partial(TestClient, app)
        else:
            app = flask.Flask(__name__)

            def scope():
                return self.authenticate(flask.request.headers, flask.abort)

            idempotent = for_flask.Idempotency(app, once, scope=scope, effects="database", wait=0)
            self._client = app.test_client

        @app.post("/")
        @idempotent
        def pay():
            self.while_paying()
            self.write("paid")
            return {}

    def write(self, what):
        with self.shop.engine.begin() as connection:
            connection.execute(note(what))

    def authenticate(self, headers, refuse):
        with self.shop.engine.connect() as connection:
            self.held_early.append(bool(connection.scalar(self.probe)))
        self.while_authenticating()
        if headers["x-user"] == "nobody":
            self.write("refused")
            refuse(401)
        return headers["x-user"]

    def post(self, user, key, token="t"):
        headers = {"X-User": user, "Idempotency-Key": key, **({"Authorization": token} if token else {})}
        answer = self._client().post("/", headers=headers)
        return answer.status_code, "idempotent-replayed" in answer.headers

    def has_record(self, user, key):
        return self.shop.once.look_up(scope=user, operation="http", key=key) is not None


def throw(error):
    raise error


FRESH, REPLAYED, REFUSED, IN_FLIGHT = (200, False), (200, True), (401, False), (409, False)


@pytest.fixture
def shop(postgres_url):
    with open_shop(postgres_url) as opened:
        yield opened


@pytest.fixture(params=["fastapi", "flask"])
def framework(request):
    return request.param


@pytest.fixture
def bank(shop, framework):
    bank = Bank(shop, framework)
    assert bank.post("ann", "first") == FRESH
    return bank


def test_only_known_credentials_claim_before_they_are_checked(bank):
    answers = [bank.post("ann", key, token) for key, token in zip("abcd", ["t", "new", "", ""], strict=True)]
    assert answers == [FRESH] * 4
    assert bank.held_early == [False, True, False, False, False]
    assert bank.post("ann", "a") == REPLAYED
    assert bank.shop.notes == ["paid"] * 5


@pytest.mark.parametrize("key", ["first", "new"])
def test_a_wrong_guess_gets_nothing_of_the_other_callers_and_is_not_made_again(bank, key):
    assert [bank.post("bob", key), bank.post("bob", key), bank.post("ann", "later")] == [
        FRESH,
        REPLAYED,
        FRESH,
    ]
    assert bank.held_early == [False, True, False, False]
    assert (bank.has_record("ann", "new"), bank.has_record("bob", key)) == (False, True)


@pytest.mark.parametrize("key", ["first", "new"])
def test_credentials_that_are_refused_get_no_replay_and_are_forgotten(bank, key):
    assert [bank.post("nobody", key), bank.post("nobody", key)] == [REFUSED, REFUSED]
    assert bank.held_early == [False, True, False]
    assert (bank.shop.notes, bank.has_record("ann", "new")) == (["paid", "refused", "refused"], False)


@pytest.mark.parametrize("user", ["ann", "bob"])
def test_the_key_is_still_held_after_authentication_rolls_back(bank, framework, user):
    elsewhere, copies = Bank(bank.shop, framework, Onceward(bank.shop.engine)), []

    def roll_back():
        with bank.shop.engine.connect() as connection:
            connection.execute(note("undone"))

    def send_a_copy():
        roll_back()
        copying = threading.Thread(target=lambda: copies.append(elsewhere.post(user, "k")))
        copying.start()
        copying.join()

    bank.while_authenticating, bank.while_paying = roll_back, send_a_copy
    assert (bank.post(user, "k"), copies, bank.shop.notes) == (FRESH, [IN_FLIGHT], ["paid"] * 2)


def test_the_copy_that_has_the_lock_runs_although_another_was_identified_first(bank):
    authenticating, overtaken = threading.Event(), threading.Event()

    def first_is_slow():
        if not authenticating.is_set():
            authenticating.set()
            assert overtaken.wait(60)

    bank.while_authenticating = first_is_slow
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(bank.post, "ann", "k")
        assert authenticating.wait(60)
        flights, identity = bank.shop.once._store.flights, ("ann", "http", "k")
        flights.lead(identity).busy_until_s = float("inf")  # as a copy that has met the lock leaves it
        overtaken.set()
        assert slow.result() == FRESH


@pytest.mark.parametrize("database", ["postgres-index", "mysql", "sqlite"])
def test_a_guess_leaves_nothing_behind_however_keys_are_held(request, framework, database):
    name, _, claim = database.partition("-")
    url = request.getfixturevalue(f"{name}_url").replace("mysql:", "mysql+pymysql:")
    with open_shop(url) as shop:
        bank = Bank(shop, framework, Onceward(shop.engine, claim=claim) if claim else None, probe=NOTHING)
        sent = [("ann", "a"), ("nobody", "b"), ("ann", "b"), ("ann", "b"), ("bob", "c"), ("ann", "c")]
        assert [bank.post(*each) for each in sent] == [FRESH, REFUSED, FRESH, REPLAYED, FRESH, FRESH]
        assert shop.notes == ["paid"] * 4 + ["refused"]


def test_an_early_claim_that_lapsed_during_authentication_is_made_again(shop, framework):
    bank = Bank(shop, framework, Onceward(shop.engine, claim_timeout=2))
    elsewhere, paid = Bank(shop, framework, Onceward(shop.engine)), []
    assert bank.post("ann", "first") == FRESH

    def stall_until_a_copy_has_paid():
        bank.while_authenticating = lambda: None
        with ThreadPoolExecutor() as threads:
            Context().run(threads.submit, wait_until, lambda: elsewhere.post("ann", "k") == FRESH).result()

    bank.while_authenticating, bank.while_paying = stall_until_a_copy_has_paid, lambda: paid.append("again")
    assert (bank.post("ann", "k"), paid, shop.notes) == (REPLAYED, [], ["paid"] * 2)
