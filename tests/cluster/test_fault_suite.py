"""A short run of the fault suite, and proof that it can fail. The long one: python -m tests.cluster.faults"""

from collections import Counter

import pytest

from tests.cluster.faults.checker import violations
from tests.cluster.faults.nemesis import WEIGHTS, schedule
from tests.cluster.faults.run import run

SEED = 1


@pytest.mark.timeout(900)
@pytest.mark.parametrize("target", ["service", "orm"])
def test_every_fault_once(cluster, target):
    history = run(cluster, target, seed=SEED, operations=1500, faults=schedule(SEED, len(WEIGHTS)))
    assert violations(history.books, history.requests) == []
    statuses = Counter(request["status"] for request in history.requests)
    assert all(statuses[status] for status in (201, 402, 412, 422, 503, None)), statuses
    assert any(request["replayed"] for request in history.requests)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("bug", "faults", "rule"),
    [
        ("record_apart", ["cut_after_commit", "cut_before_commit"] * 3, "one effect per key"),
        ("unconfirmed_replay", ["lose_unreplicated_commits"], "nothing acknowledged is lost"),
        ("unchecked_token", [], "one winner per token"),
    ],
)
def test_a_planted_bug_is_caught(cluster, bug, faults, rule):
    for _ in range(3):  # what a fault interrupts is a matter of timing
        history = run(cluster, "service", seed=SEED, operations=1000, faults=faults, bug=bug)
        if found := dict(violations(history.books, history.requests)):
            break
    assert rule in found


TRANSFER = {"id": "t1", "from": "A", "to": "B", "amount": 7}
BOOKS = {"opening": {"A": 10, "B": 0}, "closing": {"A": 3, "B": 7}, "transfers": [TRANSFER]}
FIRST = {
    "from": "A",
    "to": "B",
    "amount": 7,
    "key": "k",
    "token": None,
    "status": 201,
    "body": '{"id": "t1"}',
    "replayed": False,
    "retry_after": False,
}


@pytest.mark.parametrize(
    ("retry", "books", "rule"),
    [
        ({}, {}, None),
        ({"status": 503, "retry_after": True}, {}, None),
        ({"status": 422, "amount": 8}, {}, None),
        ({"body": '{"id":"t1"}'}, {}, "one answer per key"),
        ({"replayed": False}, {}, "one answer per key"),
        ({"status": 412}, {}, "one answer per key"),
        ({"status": 422}, {}, "one answer per key"),
        ({"status": 402}, {}, "a refusal has no effect"),
        ({"status": 503}, {}, "a failure invites a retry"),
        ({"status": 500, "retry_after": True}, {}, "a failure invites a retry"),
        ({}, {"closing": {"A": 3, "B": 8}}, "money is conserved"),
        ({}, {"transfers": [], "closing": BOOKS["opening"]}, "nothing acknowledged is lost"),
        ({}, {"transfers": [TRANSFER, {**TRANSFER, "id": "t2"}]}, "one effect per key"),
        ({}, {"transfers": [TRANSFER, {**TRANSFER, "id": "t2", "amount": 1}]}, "every effect was asked for"),
    ],
)
def test_each_rule_of_the_checker(retry, books, rule):
    found = dict(violations(BOOKS | books, [FIRST, FIRST | {"replayed": True} | retry]))
    assert rule in found if rule else not found


def test_a_seed_fixes_the_faults():
    assert schedule(7, 200) == schedule(7, 200) != schedule(8, 200)
    assert set(schedule(7, len(WEIGHTS))) == set(WEIGHTS)
