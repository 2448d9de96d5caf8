"""What the page shows is what happened in the books."""

import pytest

from tests.ledger.served import command, problem
from tests.support.processes import onceward_serve

COMPARISON = {
    "A new key each time": ["Paid twice", "Paid anyway"],
    "A token alone": ["Paid once, but in doubt", "Stopped in time"],
    "The same key": ["Paid once, and knows it", "Paid anyway"],
    "Both": ["Paid once, and knows it", "Stopped in time"],
}
ONCE, DOUBT = "Paid once, and knows it", "Paid once, but in doubt"
# For a new key, a token alone, the same key and both: the verdict, and how much left the account.
EXPERIMENTS = {
    "Send a transfer": [("Paid once", 10)] * 4,
    "Lose the answer": [("The client cannot tell", 10)] * 4,
    "Race five copies": [("Paid 5 times", 50), (DOUBT, 10), (ONCE, 10), (ONCE, 10)],
    "Retry with another amount": [("Paid twice", 21), (DOUBT, 10), ("Paid once", 10), ("Paid once", 10)],
    "Change the balance first": [("Paid anyway", 11), ("Stopped in time", 1)] * 2,
    "Return to the old balance": [("Paid anyway", 10), ("Stopped in time", 0)] * 2,
}


def test_a_fresh_tenant_reaches_the_comparison_by_keyboard_alone(visit):
    user = visit(connect=False)
    page, keyboard = user.page, user.page.keyboard

    def tab_to(locator):
        for _ in range(30):
            if locator.evaluate("node => node === document.activeElement"):
                return
            keyboard.press("Tab")
        pytest.fail(f"Tab never reached {locator}")

    def enter(locator):
        tab_to(locator)
        keyboard.press("Enter")
        user.wait()

    assert page.get_by_text("moves real balances").is_visible()
    tab_to(page.get_by_label("API key"))
    keyboard.insert_text(user.tenant.api_key)
    enter(page.get_by_label("API key"))
    assert page.get_by_text("needs two accounts").is_visible()
    enter(page.get_by_role("button", name="Open two demo accounts"))
    enter(page.get_by_role("button", name="Compare all four"))
    assert user.comparison == COMPARISON
    assert sorted(user.tenant.balances().values()) == [74, 926]

    enter(page.get_by_role("button", name=ONCE).first)
    enter(user.run.locator("summary.row").last)
    assert "idempotent-replayed: true" in user.run.inner_text()


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_each_experiment_under_each_protection(visit, experiment):
    user = visit(A=500, B=200)
    balance = 500
    protections = ["A new key", "A token alone", "The same key", "Both"]
    for protection, (verdict, moved) in zip(protections, EXPERIMENTS[experiment], strict=True):
        user.choose(protection)
        user.press(experiment)
        balance -= moved
        assert user.tenant.balances() == {"A": balance, "B": 700 - balance}
        # On a slow machine a copy may find the first still running.
        assert user.verdict == verdict or (user.verdict, verdict) == ("Told to wait", ONCE)
        assert f"{balance} v" in user.rows[-1]


def test_the_timeline_shows_attempts_headers_balances_and_versions(visit):
    user = visit(A=500, B=200)
    user.press("Lose the answer")
    user.press("Retry the last transfer")
    (key,) = {request.headers["idempotency-key"] for request in user.requests if request.method == "POST"}
    assert user.rows == [
        "Look at the accounts 500 v1 200 v1",
        f"Pay 10 key …{key[-4:]} Lost 201 created \N{MINUS SIGN}10 490 v2 +10 210 v2",
        f"Retry key …{key[-4:]} 201 replayed 490 v2 210 v2",
    ]
    user.run.locator("summary.row").last.click()
    (transfer,) = user.tenant.listed("/transfers")
    assert f"Idempotency-Key: {key}" in user.run.inner_text()
    assert f'"id": "{transfer["id"]}"' in user.run.inner_text()


def test_names_stay_text_and_amounts_exact_on_a_narrow_screen(visit):
    payer, payee, amount = '<img src=x> "7", 8/?#%', "W" * 64, 2**53 + 1
    user = visit(connect=False, width=320)
    user.tenant.open("..", 1)
    user.tenant.open(payer, 2**63 - 1, name="<script>alert(1)</script>")
    user.tenant.open(payee, 0)
    user.connect()
    user.set_amount(amount)
    user.press("Compare all four")
    assert user.comparison == COMPARISON
    moved = 7 * amount + 4
    assert user.tenant.balances() == {"..": 1, payer: 2**63 - 1 - moved, payee: moved}
    assert user.page.locator("#balances dt").all_inner_texts() == [payer, payee]
    assert user.page.locator("#balances b").all_inner_texts() == [f"{2**63 - 1 - moved:,}", f"{moved:,}"]
    assert f"+{amount:,}" in user.rows[-1]
    user.run.locator("summary.row").last.click()
    assert user.run.inner_text().count(f'"amount": {amount}') == 2
    assert user.page.locator("#from option").first.inner_text() == f"{payer} (<script>alert(1)</script>)"
    assert user.page.locator("main img, main script").count() == 0
    assert user.page.evaluate("document.documentElement.scrollWidth") == 320


def test_the_api_key_is_kept_nowhere(visit):
    user = visit(A=500, B=200, connect=False)
    user.connect(f"\ufeff bearer {user.tenant.api_key} ")
    user.press("Send a transfer")
    assert user.verdict == "Paid once"
    assert user.tenant.api_key not in user.page.content() + user.page.url
    assert user.page.context.storage_state() == {"cookies": [], "origins": []}
    assert user.page.evaluate("sessionStorage.length") == 0
    user.page.get_by_role("link", name="Key policy").click()
    user.page.go_back()
    assert user.page.get_by_label("API key").input_value() == ""
    user.press("Send a transfer")
    assert "Connect with an API key first" in user.notice

    user.connect()
    user.press("Forget the API key")
    user.press("Send a transfer")
    assert "Connect with an API key first" in user.notice
    assert user.tenant.balances()["A"] == 490


def test_refusals_are_explained(visit):
    user = visit(A=5, B=0, connect=False)
    for api_key, cause in [("", "Paste an API key"), ("clé", "ASCII"), ("wrong", "wrong or revoked")]:
        user.connect(api_key)
        assert cause in user.notice
    user.tenant.open("C", 0, currency="EUR")
    user.connect()
    assert user.notice == ""

    def send(button="Send a transfer"):
        user.press(button)
        return user.notice

    assert "nothing to retry" in send("Retry the last transfer")
    assert "402: The paying account holds too little" in send("Lose the answer")
    assert user.verdict == "Could not finish"
    assert "402" in send("Compare all four")
    assert list(user.comparison.values()) == [["Could not finish"], [], [], []]
    for amount in ("0", "1.5", "1e3", "1,000", "", 2**63):
        user.set_amount(amount)
        assert "digits only" in send()
    user.set_amount(" 1 ")
    user.page.locator("#to").select_option("A")
    assert "two different accounts" in send()
    user.page.locator("#to").select_option("C")
    assert "different currencies" in send()
    user.tenant.delete("/accounts/C").raise_for_status()
    assert "has been deleted" in send()
    assert user.tenant.balances() == {"A": 5, "B": 0}

    command("tenants", "revoke", user.tenant.name, "--db", user.tenant.db)
    assert "wrong or revoked" in send()
    assert user.page.get_by_label("API key").is_visible()


def test_an_answer_that_is_really_lost_is_retried_under_its_key(visit):
    user = visit(A=500, B=200)
    user.choose("A new key")
    user.page.route("**/transfers", lambda route: (route.fetch(), route.abort()), times=1)
    user.press("Send a transfer")
    assert "No answer came" in user.notice
    assert "may or may not have moved" in user.notice
    user.press("Retry the last transfer")
    assert (user.verdict, user.tenant.balances()["A"]) == (ONCE, 490)


def test_an_outage_is_explained(visit, postgres_url, proxy, spawn):
    database = proxy(postgres_url)
    server = spawn(onceward_serve("--db", database.url))
    user = visit(db=postgres_url, url=server.url, A=500, B=200)
    user.press("Lose the answer")
    database.stop()
    user.press("Retry the last transfer")
    assert "503: The server cannot use its database" in user.notice
    server.kill()
    user.press("Compare all four")
    assert "See that the server is running" in user.notice


def test_the_policy_admits_no_inline_script_and_only_the_pages_files_are_served(visit):
    user = visit(connect=False)
    policy = user.tenant.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    with pytest.raises(Exception, match="TrustedHTML"):
        user.page.evaluate("document.body.innerHTML = '<b>'")
    user.errors.clear()
    for path in ("/static/nothing.js", "/static/..%2Fsite.py", "/static/"):
        problem(user.tenant.get(path), 404, "not-found")


def test_text_has_contrast_in_light_and_dark(visit):
    user = visit(A=500, B=200)
    user.press("Compare all four")
    read = """nodes => nodes.map(node => [getComputedStyle(node).color,
        getComputedStyle(node.closest('.panel, article, .run, body')).backgroundColor])"""

    def luminance(colour):
        channels = [((int(each) / 255 + 0.055) / 1.055) ** 2.4 for each in colour[4:-1].split(",")]
        return 0.05 + sum(map(float.__mul__, channels, (0.2126, 0.7152, 0.0722), strict=True))

    for scheme in ("light", "dark"):
        user.page.emulate_media(color_scheme=scheme)
        for pair in user.page.locator("h1, p, b, strong, code, small").evaluate_all(read):
            text, ground = map(luminance, pair)
            assert (ground / text if scheme == "light" else text / ground) >= 4.5, pair
