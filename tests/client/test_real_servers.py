"""The clients against the transfer service and a FastAPI application, over a network that loses things."""

import contextlib

import pytest

from onceward.client import OutcomeUnknown, key_of
from tests.http.pairs import PAIRS
from tests.http.site import Intent, Site, is_replay
from tests.ledger.served import Tenant, audit
from tests.support.processes import onceward_serve

TRANSFER = {"from": "A", "to": "B", "amount": 100}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    db = f"sqlite:///{tmp_path_factory.mktemp('service') / 'ledger.db'}"
    with onceward_serve("--db", db) as server:
        server.db = db
        yield server
        audit(db)


@pytest.fixture
def books(service):
    with contextlib.closing(Tenant(service.db, service.url, A=500, B=0)) as tenant:
        yield tenant


@pytest.fixture
def network(service, proxy):
    return proxy(service.url)


@pytest.fixture
def pay(connect, network, books):
    client = connect(origins=[network.url])

    def pay(headers=(), **fields):
        headers = {"Authorization": f"Bearer {books.api_key}", **dict(headers)}
        return client.post(f"{network.url}/transfers", json={**TRANSFER, **fields}, headers=headers)

    return pay


def test_lost_requests_and_answers_move_money_once(pay, network, books):
    cuts = [network.cut_before(b"POST"), network.cut_after(b"amount"), network.cut_after(b"amount")]
    answer = pay()
    assert all(cut.is_set() for cut in cuts)
    assert (answer.status_code, is_replay(answer)) == (201, True)
    assert books.get(f"/idempotency-keys/{key_of(answer)}").json()["response"]["body"] == answer.json()
    assert not is_replay(pay())
    assert books.balances() == {"A": 300, "B": 200}


def test_a_token_that_the_lost_attempt_spent_gives_its_answer(pay, network, books):
    network.cut_after(b"amount")
    assert pay({"Transfer-Precondition": books.token()}).status_code == 201
    assert books.balances() == {"A": 400, "B": 100}


@pytest.mark.parametrize("lose", ["cut_before", "cut_after"])
def test_recorded_refusals_are_answers_even_after_a_loss(pay, network, books, lose):
    books.transfer(reference="rent").raise_for_status()
    for fields, status in [({"amount": 1000}, 402), ({"to": "Z"}, 404), ({"reference": "rent"}, 409)]:
        cut = getattr(network, lose)(b"amount")
        assert (pay(**fields).status_code, cut.is_set()) == (status, True)
    assert books.balances() == {"A": 400, "B": 100}


def test_a_stale_token_is_an_answer_only_if_nothing_was_lost(pay, network, books):
    stale = {"Transfer-Precondition": books.token()}
    books.transfer().raise_for_status()
    assert pay(stale).status_code == 412
    network.cut_after(b"amount")
    with pytest.raises(OutcomeUnknown):
        pay(stale)


@pytest.fixture(scope="module")
def application(tmp_path_factory):
    folder = tmp_path_factory.mktemp("application")
    (pair,) = [each for each in PAIRS if each.name == "fastapi-sync-sqlite"]
    with contextlib.ExitStack() as stack:
        yield Site(pair, f"sqlite:///{folder / 'site.db'}", folder, stack)


def test_an_adapter_runs_an_intent_once(connect, application, proxy):
    network, intent = proxy(application.first.url), Intent(application)
    client = connect(origins=[network.url])
    headers = {"X-Do": "write commit", "X-Name": intent.name, "Authorization": "Bearer ann"}
    network.cut_after(b"amount")
    answer = client.post(f"{network.url}/do", json={"amount": 10}, headers=headers)
    assert (answer.status_code, is_replay(answer), intent.runs, intent.effects) == (201, True, 1, 1)


def test_a_call_that_gave_up_on_a_slow_handler_is_resumed(connect, application):
    url, intent = application.first.url, Intent(application)
    headers = {"X-Do": "write commit hold", "X-Name": intent.name, "Authorization": "Bearer ann"}
    with pytest.raises(OutcomeUnknown) as unknown:
        connect(origins=[url], deadline=2).post(f"{url}/do", json={"amount": 10}, headers=headers)
    intent.release()
    headers["Idempotency-Key"] = unknown.value.key
    answer = connect(origins=[url]).post(f"{url}/do", json={"amount": 10}, headers=headers)
    assert (answer.status_code, intent.effects) == (201, 1)
