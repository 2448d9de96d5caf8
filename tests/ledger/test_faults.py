"""When the database fails, the answer is 503 and a retry under the same key finds out."""

import socket
from functools import partial

import pytest

from tests.ledger.served import audit, locked, problem, replayed, sql, together
from tests.support.processes import wait_until

PAID_ONCE = {"A": 400, "B": 300}


@pytest.fixture
def link(postgres_url, proxy):
    return proxy(postgres_url)


@pytest.fixture
def client(postgres_url, link, serve, tenant):
    return tenant(postgres_url, serve("--db", link.url).url, A=500, B=200)


def assert_invites_retry(answer):
    assert answer.status_code == 503, answer.text
    assert int(answer.headers["retry-after"]) >= 1
    assert "127.0.0.1" not in answer.text


def retried(client):
    return wait_until(lambda: "retry-after" not in (answer := client.transfer(key="k")).headers and answer)


@pytest.mark.parametrize("committed", [False, True])
def test_a_connection_lost_at_the_commit(client, link, committed):
    client.transfer(501)  # so that the next COMMIT is a transfer's, not a look-up of the API key
    (link.cut_after if committed else link.cut_before)(b"COMMIT\0")
    problem(lost := client.transfer(key="k"), 503, "outcome-unknown")
    assert_invites_retry(lost)
    again = retried(client)
    assert (again.status_code, replayed(again)) == (201, committed)
    assert client.balances() == PAID_ONCE


@pytest.mark.parametrize("fault", ["stop", "black_hole"])
def test_an_unreachable_database(client, link, fault):
    getattr(link, fault)()
    calls = [partial(client.transfer, key="k")] * 3 + [
        partial(client.get, path) for path in ("/accounts", "/health")
    ]
    for answer in together([*calls, partial(client.post, "/accounts", json={"id": "A", "balance": 0})]):
        assert_invites_retry(answer)
    assert client.get("/idempotency-policy").status_code == 200
    link.heal()
    link.start()
    assert retried(client).status_code == 201
    assert client.balances() == PAID_ONCE


def test_a_lock_that_is_never_released_gets_503_and_leaves_the_key_free(db, serve, tenant):
    client = tenant(db, serve("--db", db).url, A=500, B=200)
    with locked(db, client, "A"):
        assert_invites_retry(client.transfer(key="k"))
        assert client.balances() == {"A": 500, "B": 200}
    assert retried(client).status_code == 201
    assert client.balances() == PAID_ONCE


def test_a_transfer_that_the_database_rejects_fails_alone(postgres_url, serve, tenant):
    """The constraint is deferred, so the whole batch has run when it fails."""
    server = serve("--db", postgres_url)
    client = tenant(postgres_url, server.url, A=500, B=0)
    sql(
        postgres_url,
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS "
        "$$BEGIN RAISE check_violation USING DETAIL = 'private-row'; END$$; "
        "CREATE CONSTRAINT TRIGGER unlucky AFTER INSERT ON ledger_transfers INITIALLY DEFERRED "
        "FOR EACH ROW WHEN (NEW.amount = 13) EXECUTE FUNCTION refuse()",
    )
    answers = together([partial(client.transfer, n, key=f"private-{n}") for n in range(1, 25)])
    problem(answers.pop(12), 500, "internal")
    assert {each.status_code for each in answers} == {201}
    assert client.balances()["B"] == 300 - 13
    assert "A request failed: CheckViolationError, 23514" in server.output
    assert client.api_key not in server.output and "private-" not in server.output

    sql(postgres_url, "DROP TRIGGER unlucky ON ledger_transfers")
    again = client.transfer(13, key="private-13")
    assert (again.status_code, replayed(again)) == (201, False)
    audit(postgres_url)


def test_clients_that_hang_up_pay_once(shared, alice):
    for number in range(50):
        with socket.create_connection(("127.0.0.1", shared.port)) as connection:
            connection.sendall(
                f"POST /transfers HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {alice.api_key}\r\n"
                f"Idempotency-Key: {number}\r\nContent-Length: 32\r\n\r\n".encode()
                + b'{"from":"A","to":"B","amount":2}'
            )
    for number in range(50):
        wait_until(lambda key=str(number): alice.transfer(2, key=key).status_code == 201)
    assert alice.balances() == PAID_ONCE
