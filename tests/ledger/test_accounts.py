from functools import partial
from urllib.parse import quote

import pytest

from tests.ledger.served import audit, problem, replayed, together


def rename(client, account="A", name="Rent", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return client.patch(f"/accounts/{account}", json={"name": name}, headers=headers)


def test_an_account_is_opened_once(alice):
    made = alice.open("C", 7, name="Café", currency="usd")
    account = {"id": "C", "name": "Café", "currency": "USD", "balance": 7, "version": 1}
    assert (made.status_code, made.json()) == (201, account)
    read = alice.get(made.headers["location"])
    assert (read.json(), read.headers["etag"]) == (account, made.headers["etag"])
    problem(alice.post("/accounts", json={"id": "C", "balance": 1}), 409, "account-exists")
    assert alice.balances()["C"] == 7


def test_a_key_is_optional_and_honoured(alice):
    send = partial(alice.post, "/accounts", data={"id": "C", "balance": 5}, headers={"Idempotency-Key": "k"})
    first, second = send(), send()
    assert (second.status_code, second.content, replayed(second)) == (201, first.content, True)
    assert second.headers["etag"] == first.headers["etag"]


def test_equity_has_no_limit(alice):
    for account in "XYZ":
        alice.open(account, 2**63 - 1)
    audit(alice.db)


def test_any_text_is_an_id(alice):
    ids = [
        "a",
        "a ",
        "a/b",
        "/",
        "..",
        "%41",
        "?#",
        "'; --",
        '"\\',
        "$1",
        "7",
        "007",
        "null",
        "é🙂",
        "\r\n",
        "🙂" * 64,
    ]
    for account in ids:
        assert alice.get(alice.open(account, 0).headers["location"]).json()["id"] == account
        paid = alice.transfer(1, "A", account, reference=account).json()
        assert (
            alice.listed("/transfers", account=account)
            == alice.listed("/transfers", reference=account)
            == [paid]
        )
    assert [each["id"] for each in alice.listed("/accounts", limit=2)] == sorted(["A", "B", *ids])
    assert alice.get("/accounts/" + quote("a/b", safe="")).json()["balance"] == 1


def test_a_rename_needs_the_current_etag(alice, bob):
    etag = alice.get("/accounts/A").headers["etag"]
    problem(rename(alice), 428, "precondition-required")
    for wrong in (
        f"W/{etag}",
        bob.get("/accounts/A").headers["etag"],
        alice.get("/accounts/B").headers["etag"],
    ):
        problem(rename(alice, If_Match=wrong), 412, "precondition-failed")
    renamed = rename(alice, If_Match=f'"other", {etag}')
    assert (renamed.status_code, renamed.json()["name"], renamed.json()["version"]) == (200, "Rent", 2)
    problem(rename(alice, If_Match=etag), 412, "precondition-failed")
    alice.transfer()
    problem(rename(alice, If_Match=renamed.headers["etag"]), 412, "precondition-failed")
    assert rename(alice, name=None, If_Match="*").json()["name"] is None
    problem(rename(alice, "C", If_Match="*"), 404, "unknown-account")


def test_a_keyed_rename_replays_although_its_etag_is_now_stale(alice):
    send = partial(rename, alice, If_Match=alice.get("/accounts/A").headers["etag"], Idempotency_Key="k")
    first, second = send(), send()
    assert (second.status_code, second.content, replayed(second)) == (200, first.content, True)


def test_of_concurrent_renames_with_one_etag_one_succeeds(alice):
    etag = alice.get("/accounts/A").headers["etag"]
    answers = together([partial(rename, alice, name=str(n), If_Match=etag) for n in range(20)])
    assert sorted(each.status_code for each in answers) == [200] + [412] * 19


@pytest.mark.parametrize("path", ["/accounts", "/accounts/A"])
def test_an_etag_holds_until_a_change(alice, path):
    cached = {"If-None-Match": alice.get(path).headers["etag"]}
    assert alice.get(path, headers=cached).status_code == 304
    alice.transfer()
    assert alice.get(path, headers=cached).status_code == 200


def test_a_deleted_account_keeps_its_history_and_frees_its_id(alice):
    old_etag = alice.get("/accounts/A").headers["etag"]
    problem(alice.delete("/accounts/A"), 409, "account-not-empty")
    emptied = alice.transfer(500).json()
    problem(alice.delete("/accounts/A", headers={"If-Match": old_etag}), 412, "precondition-failed")
    deleted = alice.delete("/accounts/A", headers={"Idempotency-Key": "k"})
    assert (deleted.status_code, deleted.content) == (204, b"")
    for gone in (alice.delete("/accounts/A"), alice.get("/accounts/A"), alice.transfer(1, "B", "A")):
        problem(gone, 404, "unknown-account")
    assert alice.balances() == {"B": 700}

    alice.open("A", 0)
    late_copy = alice.delete("/accounts/A", headers={"Idempotency-Key": "k"})
    assert (late_copy.status_code, replayed(late_copy)) == (204, True)
    problem(rename(alice, If_Match=old_etag), 412, "precondition-failed")
    assert alice.balances() == {"A": 0, "B": 700}
    assert alice.listed("/transfers", account="A") == [emptied]


def test_money_never_lands_in_a_deleted_account(alice):
    for number in range(15):
        alice.open(account := f"C{number}", 0)
        race = [partial(alice.transfer, 1, "A", account), partial(alice.delete, f"/accounts/{account}")]
        assert [each.status_code for each in together(race)] in ([201, 409], [404, 204])
    assert sum(alice.balances().values()) == 700
