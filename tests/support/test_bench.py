"""The benchmark counts correct answers, and disqualifies a contestant that the database contradicts."""

import sys
import time
from functools import partial

import psutil
import pytest

from bench.harness import Incorrect, Measurement, Results, Sample, Settings, Suite
from bench.report import summarise
from bench.slices import in_slices
from bench.transfers import TransferServer, create_books, read_books
from tests.support.postgres import query
from tests.support.processes import Process, wait_until

SETTINGS = Settings(connections=2, accounts=10)


@pytest.fixture
def unprotected(postgres_url, spawn):
    create_books(postgres_url, SETTINGS.accounts)
    process = spawn(Process([sys.executable, "-m", "bench.apps.asgi", "unprotected", "{port}", postgres_url]))
    return TransferServer(process, SETTINGS, partial(read_books, postgres_url))


def test_refusals_are_not_counted(unprotected, postgres_url):
    query(postgres_url, "UPDATE accounts SET balance = 0")
    sample = unprotected.measure("spread", 2)
    assert sample.correct == 0
    assert list(sample.wrong) == ["status 402"]


def test_a_repeated_effect_disqualifies(unprotected):
    with pytest.raises(Incorrect, match="two different answers"):
        unprotected.measure("replay", 2)
    with pytest.raises(Incorrect, match="twice"):
        unprotected.verify()


def test_answers_must_match_the_books(unprotected, postgres_url):
    sample = unprotected.measure("hot", 2)
    assert sample.correct > 0
    assert not sample.wrong
    unprotected.verify()

    query(postgres_url, "UPDATE accounts SET balance = balance + 1 WHERE id = '1'")
    with pytest.raises(Incorrect, match="balances"):
        unprotected.verify()
    query(postgres_url, "DELETE FROM transfers")
    with pytest.raises(Incorrect, match="not in the database"):
        unprotected.verify()


def test_a_share_is_the_median_of_each_rounds_own():
    rates = {"plain": (100, 1000, 10), "protected": (90, 800, 5)}
    measurements = [
        Measurement(name, "spread", number, Sample(correct, 1), 1, None, 0)
        for name, rounds in rates.items()
        for number, correct in enumerate(rounds)
    ]
    suite = Suite(dict.fromkeys(rates), ["spread"], baselines=[], controls={"protected": "plain"})
    rows = summarise(suite, Results(measurements))["loads"]["spread"]
    assert [row["ratio_to"]["control"] for row in rows.values()] == [None, 0.8]


def test_servers_take_turns_and_none_stays_frozen_after_a_load_fails(spawn):
    servers = [spawn(Process(["sleep", "60"], ready=lambda: True)).family() for _ in range(2)]

    def frozen():
        return [each.status() == psutil.STATUS_STOPPED for (each,) in servers]

    def watch():
        for expected in ([True, False], [False, True], [True, False]):
            wait_until(lambda expected=expected: frozen() == expected, what="the next turn")
        raise Incorrect("after three turns")

    with pytest.raises(Incorrect, match="three turns"):
        in_slices(servers, [watch, partial(time.sleep, 0)])
    assert frozen() == [False, False]
