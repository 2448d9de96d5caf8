"""The ways in which an API can show its effects."""

import pytest


@pytest.mark.parametrize(
    ("effects", "step"),
    [
        ("/list", "1"),
        ("/entries", "2"),
        ("/cursor", "1"),
        ("/url", "1"),
        ("/link", "1"),
        ("/has-more", "1"),
        ("/total", "1"),
        ("/account", "-5"),
        ("/account#version", "1"),
        ("/decimal#wallet.available", "0.05"),
    ],
)
def test_effects_are_counted(serve, check, effects, step):
    report = check(serve("optional_key").url, effects=effects)
    assert (report["exit_code"], report["effect_step"]) == (0, step), report

    # Three writes are enough for the first trial, and the earlier payments fill more than a page.
    faulty = serve("repeats_behind_replay")
    faulty.sql("INSERT INTO payments (amount, visible_at) VALUES (1, 0), (1, 0), (1, 0), (1, 0), (1, 0)")
    assert check(faulty.url, "--max-writes", "3", effects=effects).named("failed") == {"retry"}


def test_late_effects_are_awaited(serve, check):
    report = check(serve("late").url, "--max-writes", "5", patience="10s")
    assert (report.named("passed"), report.named("failed")) == ({"retry", "new-key", "lost-answer"}, set())
    faulty = serve("late", "repeats_behind_replay")
    assert check(faulty.url, "--max-writes", "3", patience="10s").named("failed") == {"retry"}


def test_a_duplicate_after_the_last_trial_is_caught(serve, check):
    rehearsal = serve()
    assert check(rehearsal.url)["exit_code"] == 0
    [(last,)] = rehearsal.sql("SELECT max(id) FROM payments")
    api = serve()
    api.sql(
        f"CREATE TRIGGER straggler AFTER INSERT ON payments WHEN new.id = {last} "
        "BEGIN INSERT INTO payments (amount, visible_at) VALUES (5, 0); END"
    )
    assert check(api.url).named("failed") == {"late-effects"}


@pytest.mark.parametrize(
    ("effects", "cause"),
    [
        ("/clock", "only this check changes"),
        ("/still", "stayed at 7"),
        ("/decimal", "#wallet.available or #wallet.held"),
        ("/account#funds", "no field funds"),
        ("/nowhere", "404"),
    ],
)
def test_an_unusable_count_is_named(serve, check, effects, cause):
    report = check(serve().url, effects=effects, patience="100ms")
    assert (report["exit_code"], report.named("passed")) == (2, set())
    assert cause in report["error"]


def test_a_list_cut_to_one_page_is_no_missing_effect(serve, check):
    report = check(serve().url, effects="/one-page", patience="100ms")
    assert (report["exit_code"], report.named("failed")) == (2, set())
    assert "one page" in report.trial("race")["detail"]
