"""Several processes on one database: on SQLite, and on PostgreSQL at both isolation levels."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest

from tests.ledger.served import audit, replayed, together
from tests.support.processes import wait_until

KILLS = 6


@pytest.fixture
def servers(setup, serve):
    return [serve(*setup[1]) for _ in range(2)]


def race(servers, calls):
    return together([partial(call, at=server.url) for call, server in zip(calls, itertools.cycle(servers))])


def statuses(answers):
    return Counter(each.status_code for each in answers)


def test_races_have_one_winner(setup, servers, tenant):
    db = setup[0]
    client = tenant(db, servers[0].url, A=1000, B=0, C=1000, D=0)
    for key in "xyz":
        copies = race(servers, [partial(client.transfer, 1, key=key)] * 30)
        done = [each for each in copies if each.status_code == 201]
        assert len({each.content for each in done}) == sum(not replayed(each) for each in done) == 1
        assert all(
            each.status_code == 409 and each.headers["retry-after"] for each in copies if each not in done
        )

        token = client.token()
        holders = [
            partial(client.transfer, 1, token=token),
            partial(client.transfer, 1, token=token, key=None),
        ]
        assert statuses(race(servers, holders * 7 + holders[::-1] * 8)) == {201: 1, 412: 29}

    for number in range(15):  # on different accounts, so that no row lock orders them
        calls = [
            partial(client.transfer, 1, *pair, reference=str(number)) for pair in ("AB", "CD", "CD", "AB")
        ]
        winner, *losers = sorted(race(servers, calls), key=lambda each: each.status_code)
        assert [each.json().get("transfer") for each in losers] == [winner.json()["id"]] * 3
    assert len(client.listed("/transfers")) == 3 + 3 + 15
    audit(db)


def test_dozens_racing_for_one_account_get_no_503(setup, servers, tenant):
    db = setup[0]
    client = tenant(db, servers[0].url, A=100, B=0, C=1000, D=1000)
    spenders = [answer for _ in range(3) for answer in race(servers, [partial(client.transfer, 1)] * 48)]
    assert statuses(spenders) == {201: 100, 402: 44}

    def both_ways(at):
        renamed = client.patch(f"{at}/accounts/C", json={"name": "busy"}, headers={"If-Match": "*"})
        return [renamed, *(client.transfer(1, *pair, at=at) for pair in ("CD", "DC") * 2)]

    assert statuses(itertools.chain(*race(servers, [both_ways] * 48))) == {200: 48, 201: 192}
    assert client.balances() == {"A": 0, "B": 100, "C": 1000, "D": 1000}
    audit(db)


def test_servers_killed_in_turn_give_each_key_one_effect_and_one_answer(setup, servers, tenant):
    db = setup[0]
    opening = dict.fromkeys("ABCD", 10**9) | {"poor": 0}
    client = tenant(db, servers[0].url, **opening)
    amounts, stop = itertools.count(1), threading.Event()
    answers, cut_off = {}, []

    def insist(chooser, amount, pair):
        """Each key has its own amount, so the books alone show a repeated effect."""
        while True:
            try:
                answer = client.transfer(amount, *pair, key=str(amount), at=chooser.choice(servers).url)
                if "retry-after" not in answer.headers:
                    return answer
            except httpx.TransportError as error:
                if not isinstance(error, httpx.ConnectError):
                    cut_off.append(amount)
            time.sleep(0.01)

    def load(seed):
        chooser = random.Random(seed)
        while not stop.is_set():
            amount, pair = next(amounts), chooser.sample(list(opening), 2)
            first, again = insist(chooser, amount, pair), insist(chooser, amount, pair)
            assert (again.status_code, again.content, replayed(again)) == (
                first.status_code,
                first.content,
                True,
            )
            answers[amount] = first

    with ThreadPoolExecutor(16) as threads:
        running = [threads.submit(load, seed) for seed in range(16)]
        try:
            for turn in range(KILLS):
                enough = len(answers) + 40
                wait_until(lambda n=enough: len(answers) > n or any(each.done() for each in running))
                servers[turn % 2].restart()
        finally:
            stop.set()
        for each in running:
            each.result()

    assert cut_off
    assert statuses(answers.values()).keys() <= {201, 402}
    told = sorted(
        (each.json() for each in answers.values() if each.status_code == 201), key=lambda t: t["amount"]
    )
    assert sorted(client.listed("/transfers", limit=1000), key=lambda t: t["amount"]) == told
    for transfer in told:
        opening[transfer["from"]] -= transfer["amount"]
        opening[transfer["to"]] += transfer["amount"]
    assert client.balances() == opening
    audit(db)
