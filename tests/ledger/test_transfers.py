"""Each outcome of a transfer, and whether it uses up its key."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial

import pytest

from tests.ledger.served import locked, problem, replayed, sql, together
from tests.support.processes import wait_until

MAX = 2**63 - 1
UNTOUCHED = {"A": 500, "B": 200}
PAID_ONCE = {"A": 400, "B": 300}


def assert_replays(first, second):
    assert (replayed(first), replayed(second)) == (False, True)
    assert (second.status_code, second.content) == (first.status_code, first.content)
    for header in ("content-type", "location"):
        assert second.headers.get(header) == first.headers.get(header)


def assert_key_is_free(client, key):
    problem(client.get(f"/idempotency-keys/{key}"), 404, "unknown-key")
    done = client.transfer(1, key=key)
    assert (done.status_code, replayed(done)) == (201, False)


def test_a_transfer_moves_money_once(alice):
    first = alice.transfer(key="k")
    body = first.json()
    assert first.status_code == 201
    assert body.items() >= {"status": "completed", "from": "A", "to": "B", "amount": 100}.items()
    assert first.headers["location"] == f"/transfers/{body['id']}"
    assert alice.get(first.headers["location"]).json() == body
    assert_replays(first, alice.transfer(key="k"))
    assert_replays(first, alice.transfer(key='"k"'))
    assert [(each["balance"], each["version"]) for each in alice.listed("/accounts")] == [(400, 2), (300, 2)]
    assert not replayed(alice.transfer(key="K"))


def test_insufficient_funds_stay_refused_after_money_arrives(alice):
    first = alice.transfer(501, key="k")
    problem(first, 402, "insufficient-funds")
    assert alice.transfer(200, "B", "A").status_code == 201
    assert_replays(first, alice.transfer(501, key="k"))
    assert alice.transfer(700).status_code == 201
    assert alice.balances() == {"A": 0, "B": 700}


@pytest.mark.parametrize("pair", [("A", "C"), ("C", "A")])
def test_an_unknown_account_uses_up_the_key(alice, pair):
    first = alice.transfer(1, *pair, key="k")
    assert "'C'" in problem(first, 404, "unknown-account")
    alice.open("C", 5)
    assert_replays(first, alice.transfer(1, *pair, key="k"))


def test_a_transfer_needs_a_key_or_a_token(alice):
    assert "Transfer-Precondition" in problem(alice.transfer(key=None), 400, "missing-key")
    assert alice.balances() == UNTOUCHED


@pytest.mark.parametrize("key", ["", '""', '"open', "k" * 256, "é".encode()])
def test_a_bad_key_is_refused_even_beside_a_token(alice, key):
    problem(alice.transfer(key=key, token=alice.token()), 400, "invalid-key")
    assert alice.balances() == UNTOUCHED


def test_a_key_given_twice_must_agree(alice):
    send = partial(alice.post, "/transfers", data={"from": "A", "to": "B", "amount": 100})
    problem(send(headers=[("Idempotency-Key", "a"), ("Idempotency-Key", "b")]), 400, "invalid-key")
    assert send(headers=[("Idempotency-Key", "a"), ("Idempotency-Key", '"a"')]).status_code == 201


def test_bad_requests_leave_the_key_free(alice):
    alice.open("E", 5, currency="eur")
    assert "amount" in problem(alice.transfer(0, key="k"), 400, "invalid-request")
    assert "memo" in problem(alice.transfer(key="k", memo="x"), 400, "invalid-request")
    assert "same account" in problem(alice.transfer(1, "A", "A", key="k"), 400, "invalid-request")
    assert "EUR" in problem(alice.transfer(1, "A", "E", key="k"), 400, "currency-mismatch")
    problem(alice.transfer(key="k", reference="r" * 2**20), 413, "request-too-large")
    assert_key_is_free(alice, "k")


def test_one_currency_moves_whatever_its_case(alice):
    alice.open("E", 5, currency="eur")
    alice.open("F", 0, currency="EUR")
    assert alice.transfer(5, "E", "F").json()["currency"] == "EUR"


def test_a_key_in_flight_gets_409_and_then_the_answer(postgres_url, serve, tenant):
    alice = tenant(postgres_url, serve("--db", postgres_url, "--wait", "50ms").url, A=500, B=200)
    with ThreadPoolExecutor() as threads:
        with locked(alice.db, alice, "A"):
            copies = as_completed([threads.submit(alice.transfer, key="k") for _ in range(2)])
            refusal = next(copies).result()
            problem(refusal, 409, "in-flight")
            assert int(refusal.headers["retry-after"]) >= 1
            wait_until(lambda: alice.get("/idempotency-keys/k").status_code == 409)
        done = next(copies).result()
    assert done.status_code == 201
    assert_replays(done, alice.transfer(key="k"))
    assert alice.balances() == PAID_ONCE


def test_a_used_reference_names_its_transfer(alice, bob):
    paid = alice.transfer(500, reference="invoice 7").json()
    refusal = alice.transfer(500, key="k", reference="invoice 7")  # not 402, although A is now empty
    assert paid["id"] in problem(refusal, 409, "reference-used")
    assert refusal.json()["transfer"] == paid["id"]
    assert "retry-after" not in refusal.headers
    assert_replays(refusal, alice.transfer(500, key="k", reference="invoice 7"))
    assert bob.transfer(reference="invoice 7").status_code == 201


def test_a_refused_transfer_does_not_use_its_reference(alice):
    problem(alice.transfer(501, reference="r"), 402, "insufficient-funds")
    assert alice.transfer(reference="r").status_code == 201


def test_a_reference_outlives_its_key(db, serve, tenant):
    client = tenant(db, serve("--db", db, "--retention", "50ms").url, A=500, B=200)
    first = client.transfer(key="k", reference="r")
    wait_until(lambda: client.get("/idempotency-keys/k").status_code == 404)
    again = client.transfer(key="k", reference="r")
    assert (again.status_code, again.json()["transfer"]) == (409, first.json()["id"])
    assert client.balances() == PAID_ONCE

    client.transfer(1, key="unused from here on")
    stale = "SELECT 1 FROM onceward_records WHERE idempotency_key = 'unused from here on'"
    wait_until(lambda: client.transfer(501) and not sql(db, stale), what="writes to purge expired records")


def test_a_balance_cannot_overflow(alice):
    alice.open("full", MAX)
    alice.open("empty", 0)
    first = alice.transfer(1, "A", "full", key="k")
    problem(first, 409, "balance-overflow")
    assert "retry-after" not in first.headers
    assert alice.transfer(MAX, "full", "empty").json()["amount"] == MAX
    assert_replays(first, alice.transfer(1, "A", "full", key="k"))
    assert alice.balances() == {**UNTOUCHED, "empty": MAX, "full": 0}


def test_a_reused_key_stays_with_the_original(alice):
    first = alice.transfer(10, key="k")
    problem(alice.transfer(99, key="k"), 422, "key-reused")
    problem(alice.transfer(-1, key="k"), 422, "key-reused")
    elsewhere = alice.post("/accounts", json={"id": "C", "balance": 1}, headers={"Idempotency-Key": "k"})
    problem(elsewhere, 422, "key-reused")
    assert_replays(first, alice.transfer(10, key="k"))
    assert alice.balances() == {"A": 490, "B": 210}


def test_a_token_alone_lets_one_transfer_through(alice):
    records = sql(alice.db, "SELECT count(*) FROM onceward_records")
    token = alice.token()
    assert alice.transfer(key=None, token=f'"{token}"').status_code == 201
    assert "does not show" in problem(alice.transfer(key=None, token=token), 412, "precondition-failed")
    assert alice.balances() == PAID_ONCE
    assert sql(alice.db, "SELECT count(*) FROM onceward_records") == records


def test_a_replay_does_not_check_its_token_again(alice):
    token = alice.token()
    first = alice.transfer(key="k", token=token)
    for again in (token, alice.token(), "nonsense", None):
        assert_replays(first, alice.transfer(key="k", token=again))


def test_stale_and_foreign_tokens_leave_the_key_free(alice, bob):
    alice.open("C", 0)
    foreign = [bob.token(), alice.token("B", "A"), alice.token("A", "C"), "", '"', "é".encode()]
    for token in [*foreign, alice.get("/accounts/A").headers["etag"]]:
        problem(alice.transfer(key="k", token=token), 412, "precondition-failed")
    stale = alice.token()
    alice.transfer(5), alice.transfer(5, "B", "A")
    problem(alice.transfer(9999, key="k", token=stale), 412, "precondition-failed")  # before the 402
    assert alice.balances() == {**UNTOUCHED, "C": 0}
    assert_key_is_free(alice, "k")


def test_a_token_does_not_survive_its_account(alice):
    alice.open("C", 0)
    token = alice.token("A", "C")
    alice.delete("/accounts/C").raise_for_status()
    problem(alice.post("/transfer-preconditions", json={"from": "A", "to": "C"}), 404, "unknown-account")
    problem(alice.transfer(1, "A", "C", token=token), 412, "precondition-failed")
    alice.open("C", 0)
    problem(alice.transfer(1, "A", "C", token=token), 412, "precondition-failed")


def test_a_keys_record_is_its_owners_alone(alice, bob):
    first = alice.transfer(key="a/b c?")
    record = alice.get("/idempotency-keys/a%2Fb%20c%3F").json()
    assert (record["key"], record["state"]) == ("a/b c?", "completed")
    assert (record["response"]["status"], record["response"]["body"]) == (201, first.json())
    assert record["completed_at"] < record["expires_at"]
    for missing in (bob.get("/idempotency-keys/a%2Fb%20c%3F"), alice.get("/idempotency-keys/" + "k" * 300)):
        assert "never proves failure" in problem(missing, 404, "unknown-key")


def test_transfers_are_listed_newest_first_in_pages(alice, bob):
    alice.open("C", 50)
    pairs = [("A", "B"), ("B", "C"), ("C", "A")] * 3
    made = [alice.transfer(1, *pair, reference=f"r{n}").json() for n, pair in enumerate(pairs)][::-1]
    for limit in (1, 3, 9, 1000):
        assert alice.listed("/transfers", limit=limit) == made
        of_c = [each for each in made if "C" in (each["from"], each["to"])]
        assert alice.listed("/transfers", limit=limit, account="C") == of_c
    assert alice.get("/transfers?account=&reference=&limit=&cursor=").json() == {"items": made, "next": None}
    assert alice.listed("/transfers", reference="r0") == [made[-1]]
    assert alice.listed("/transfers", reference="r0", account="B") == [made[-1]]
    assert alice.listed("/transfers", reference="r0", account="C") == []
    assert bob.listed("/transfers") == bob.listed("/transfers", reference="r0") == []
    problem(bob.get(f"/transfers/{made[0]['id']}"), 404, "not-found")


def test_waiting_transfers_share_a_commit(postgres_url, serve, tenant):
    client = tenant(postgres_url, serve("--db", postgres_url).url, A=10**6, B=0)
    commits = "SELECT count(*), count(DISTINCT xmin::text) FROM ledger_transfers"

    def shared_one():
        assert {each.status_code for each in together([partial(client.transfer, 1)] * 30)} == {201}
        ((transfers, transactions),) = sql(postgres_url, commits)
        return transactions < transfers

    wait_until(shared_one)
    assert not sql(
        postgres_url,
        "SELECT xmin::text FROM ledger_transfers EXCEPT SELECT xmin::text FROM onceward_records",
    )
