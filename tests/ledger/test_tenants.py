import httpx
import pytest

from tests.ledger.served import command, problem, quick_command, replayed, sql
from tests.support.processes import wait_until

PUBLIC = ["/idempotency-policy", "/openapi.json", "/health"]
PRIVATE = [
    *[("POST", path) for path in ("/accounts", "/transfers", "/transfer-preconditions")],
    *[
        ("GET", path)
        for path in ("/accounts", "/accounts/A", "/transfers", "/transfers/x", "/idempotency-keys/k")
    ],
    *[(method, "/accounts/A") for method in ("PATCH", "DELETE")],
]


def manage(client, verb, *options):
    return quick_command("tenants", verb, client.name, "--db", client.db, *options)


def test_only_public_routes_answer_without_a_key(shared, alice):
    wrong = ["Bearer", "Bearer wrong", f"Basic {alice.api_key}", alice.api_key, f"Bearer {alice.api_key} x"]
    with httpx.Client(base_url=shared.url, trust_env=False) as anonymous:
        for headers in [{}, *({"Authorization": value} for value in wrong)]:
            for method, path in PRIVATE:
                refusal = anonymous.request(method, path, headers=headers, content="not even valid")
                problem(refusal, 401, "unauthorized")
                assert refusal.headers["www-authenticate"].startswith("Bearer")
        for path in PUBLIC:
            assert alice.name not in anonymous.get(path).raise_for_status().text
        assert anonymous.get("/accounts", headers={"Authorization": f"bearer  {alice.api_key}"}).is_success


def test_tenants_share_neither_keys_nor_accounts(alice, bob):
    first, second = alice.transfer(key="k"), bob.transfer(key="k")
    assert first.json()["id"] != second.json()["id"]
    assert alice.balances() == bob.balances() == {"A": 400, "B": 300}
    alice.open("C", 0)
    for refusal in (bob.get("/accounts/C"), bob.delete("/accounts/C"), bob.transfer(1, "A", "C")):
        problem(refusal, 404, "unknown-account")


def test_a_rotated_key_replays_what_the_old_one_sent(alice):
    first = alice.transfer(key="k")
    new_key = manage(alice, "rotate")
    problem(alice.transfer(key="k"), 401, "unauthorized")
    alice.use(new_key)
    again = alice.transfer(key="k")
    assert (again.content, replayed(again)) == (first.content, True)


def test_an_old_key_works_until_its_grace_ends(alice):
    manage(alice, "rotate", "--grace", "1h")
    assert alice.transfer().status_code == 201
    manage(alice, "rotate", "--grace", "1ms")
    wait_until(lambda: alice.transfer(1).status_code == 401)
    problem(alice.get("/accounts"), 401, "unauthorized")


@pytest.mark.parametrize(
    "request_",
    [{"key": "k"}, {"key": "new"}, {"key": "k", "amount": 5}, {"amount": 0}, {"amount": 999}, {"key": None}],
    ids=["replay", "new", "reuse", "invalid", "refused", "keyless"],
)
def test_a_revoked_key_gets_nothing_but_401_at_once(alice, request_):
    assert alice.transfer(key="k").status_code == 201
    manage(alice, "revoke")
    problem(alice.transfer(**request_), 401, "unauthorized")
    assert f"{alice.name}\trevoked" in quick_command("tenants", "list", "--db", alice.db)
    alice.use(manage(alice, "rotate"))
    assert alice.balances() == {"A": 400, "B": 300}


def test_add_prints_only_a_key_which_is_stored_hashed(db):
    added = command("tenants", "add", "Acme Ltd", "--db", db)
    (api_key,) = added.stdout.splitlines()
    assert (added.returncode, added.stderr) == (0, "")
    ((stored, *_),) = sql(db, "SELECT * FROM ledger_api_keys")
    assert api_key[3:] not in stored
    assert sql(db, "SELECT * FROM ledger_accounts") == []
    for arguments, cause in [
        (["add", " Acme Ltd "], "already a tenant"),
        (["add", "a\nb"], "printable"),
        (["rotate", "nobody"], "no tenant 'nobody'"),
    ]:
        refused = command("tenants", *arguments, "--db", db)
        assert (refused.returncode, refused.stdout) == (2, "")
        assert cause in refused.stderr
