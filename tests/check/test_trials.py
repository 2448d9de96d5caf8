"""Each planted fault is caught by its trial, and no habit of a correct API is taken for one."""

import time

import pytest

from onceward.check.session import Session

CALLERS = ("--header", "Authorization: Bearer alice-key", "--other-header", "Authorization: Bearer bob-key")
WITH_REFERENCE = '{"amount": 5, "reference": "order-{{unique}}"}'


@pytest.mark.parametrize(
    ("traits", "trial", "kind", "shows_in_answers"),
    [
        ("ignores_keys", "retry", "repeated effect", True),
        ("ignores_keys volatile", "retry", "repeated effect", True),
        ("repeats_behind_replay", "retry", "repeated effect", False),
        ("finds_by_body", "new-key", "missing effect", True),
        ("forgets_on_reset", "lost-answer", "repeated effect", True),
        ("cancels slow", "hang-up", "repeated effect", False),
        ("no_lock slow", "race", "repeated effect", True),
        ("no_fingerprint", "other-body", "another request's answer", True),
        ("body_in_key", "other-body", "repeated effect", True),
        ("mismatch_forgets", "other-body", "repeated effect", True),
        ("body_in_key raw_fingerprint", "reordered", "repeated effect", True),
        ("null_key no_fingerprint", "missing-key", "missing effect", True),
        ("works_then_refuses", "missing-key", "yet took effect", False),
        ("ignores_bad_keys", "malformed-key", "repeated effect", True),
        ("shortens_keys", "malformed-key", "missing effect", True),
        ("shared_keys", "two-callers", "another request's answer", True),
        ("shared_keys private_lists", "two-callers", "another request's answer", True),
    ],
)
def test_a_planted_fault_fails_its_trial(serve, check, traits, trial, kind, shows_in_answers):
    callers = CALLERS if trial == "two-callers" else ()
    report = check(serve(*traits.split()).url, *callers, patience="300ms")
    found = report.trial(trial)
    assert (report["exit_code"], found["verdict"]) == (1, "failed"), found
    assert kind in found["detail"]
    assert found["evidence"]
    assert found["fix"]

    blind = check(serve(*traits.split()).url, *callers, effects=None)
    assert (trial in blind.named("failed")) == shows_in_answers, blind
    assert "--effects" in blind["not_seen"][0]


@pytest.mark.parametrize(
    ("fault", "trial"),
    [
        ("finds_by_body", "new-key"),
        ("no_fingerprint", "other-body"),
        ("refuses_retries mismatch_forgets", "other-body"),
        ("null_key no_fingerprint", "missing-key"),
        ("shortens_keys", "malformed-key"),
        ("shared_keys", "two-callers"),
    ],
)
def test_a_lock_that_outlasts_its_answer_hides_no_fault(serve, check, fault, trial):
    api = serve("conflicts", "lingers", *fault.split())
    assert trial in check(api.url, *CALLERS, effects=None).named("failed")


def test_a_409_that_lasts_is_the_refusal(serve, check):
    report = check(serve("mismatch_409").url, patience="300ms")
    assert (report["exit_code"], report.named("noted")) == (0, {"other-body"}), report
    assert report.trial("other-body")["detail"] == "refused with 409"
    assert report["writes_sent"] > check(serve().url)["writes_sent"]


def test_a_stalled_checker_asks_again(serve, check, monkeypatch):
    send = Session.send

    def stalling(session, operation, label, **faults):
        answer = send(session, operation, label, **faults)
        if label == "other body" and answer.in_flight:
            time.sleep(session.options.patience_seconds)
        return answer

    monkeypatch.setattr(Session, "send", stalling)
    report = check(serve("conflicts", "lingers").url, effects=None, patience="2s")
    assert "other-body" in report.named("passed"), report


def test_one_fault_is_not_blamed_on_other_trials(serve, check):
    assert check(serve("mismatch_forgets").url).named("failed") == {"other-body"}


@pytest.mark.parametrize("effects", ["/count", None])
@pytest.mark.parametrize(
    ("traits", "noted"),
    [
        ("conflicts", set()),
        ("conflicts lingers", set()),
        ("optional_key replays_200", set()),
        ("volatile", set()),
        ("quoted_keys", set()),
        ("rate_limited", set()),
        ("private_lists", set()),
        ("any_key", {"malformed-key"}),
        ("raw_fingerprint mismatch_400", {"reordered", "other-body"}),
    ],
)
def test_a_correct_api_passes(serve, check, traits, noted, effects):
    report = check(serve(*traits.split()).url, *CALLERS, effects=effects, patience="10s")
    assert (report["exit_code"], report.named("noted")) == (0, noted), report
    assert report.named("skipped") == ({"crash"} if effects else {"crash", "hang-up", "late-effects"})


def test_an_api_that_refuses_every_retry_only_departs(serve, check):
    report = check(serve("refuses_retries").url, patience="300ms")
    assert report["exit_code"] == 0, report
    assert "refused with 409" in report.trial("retry")["departures"][0]


def test_an_api_that_merges_equal_keyless_requests_passes_twice(serve, check):
    api = serve("body_as_key")
    assert check(api.url)["exit_code"] == 0
    again = check(api.url, patience="100ms")
    assert (again["exit_code"], again.named("noted")) == (0, {"missing-key"})


def test_twenty_runs_raise_no_false_alarm(serve, check):
    apis = [serve("volatile"), serve("volatile", "conflicts", "replays_200", "optional_key")]
    for number in range(20):
        report = check(apis[number % 2].url, *CALLERS, patience="10s")
        assert len(report.named("passed")) == 11, report


def test_forms_and_another_key_header(serve, check):
    report = check(serve("own_header").url, "--key-header", "X-Request-Key", data="to=B&amount=5")
    assert report.named("passed") >= {"reordered", "other-body"}
    assert report["exit_code"] == 0


@pytest.mark.parametrize("effects", ["/count", None])
@pytest.mark.parametrize("traits", [(), ("returns_existing",)])
def test_unique_references(serve, check, traits, effects):
    report = check(serve(*traits).url, *CALLERS, data=WITH_REFERENCE, effects=effects)
    assert (report["exit_code"], report.named("noted")) == (0, set()), report

    fixed = check(serve(*traits).url, data='{"amount": 5, "reference": "order-1"}', effects=effects)
    assert fixed["exit_code"] == 2
    assert "{{unique}}" in fixed.trial("new-key")["detail"]
    assert fixed.named("passed") <= {"retry"}


@pytest.mark.parametrize("traits", [("mute",), ("mute", "ignores_keys")])
def test_answers_that_name_nothing_prove_nothing(serve, check, traits):
    report = check(serve(*traits).url, effects=None)
    assert (report["exit_code"], report.named("passed")) == (2, set())
    assert check(serve(*traits).url)["exit_code"] == int("ignores_keys" in traits)


def test_a_body_refused_under_any_key_is_no_pass(serve, check):
    report = check(serve("fixed_amount", "no_fingerprint").url)
    assert (report["exit_code"], report.named("inconclusive")) == (2, {"other-body"})


def test_only_an_amount_is_changed_unasked(serve, check):
    api = serve("no_fingerprint")
    data = '{"to": 7, "amount": true}'
    assert "other-body" in check(api.url, data=data).named("skipped")
    assert "other-body" in check(api.url, "--other-data", data.replace("7", "8"), data=data).named("failed")


def test_running_out_of_funds_is_no_verdict(serve, check):
    report = check(serve("short_of_funds").url, patience="200ms")
    assert (report["exit_code"], report.named("failed")) == (2, set())
    assert "smaller amount" in report.trial("other-body")["detail"]
