"""Any mix of keys, tokens, retries and batches gives what a sequential model gives.

Requests go out in bursts, so that they share batches. A burst passes if some order of its requests, applied
to the model one at a time, gives exactly the answers that the service gave.
"""

import copy
import random
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import pytest

from tests.ledger.served import audit, replayed, together

MAX = 2**63 - 1
ACCOUNTS = {"A": (60, None), "B": (60, None), "C": (0, None), "full": (MAX - 5, None), "euro": (9, "EUR")}
SEEDS = (1, 2)
BURSTS = 40


@dataclass(frozen=True)
class Token:
    text: str
    versions: tuple


@dataclass(frozen=True)
class Request:
    source: str
    target: str
    amount: int
    reference: str | None
    key: str | None
    token: Token | None

    def send(self, client, at):
        more = {"reference": self.reference} if self.reference else {}
        token = self.token and self.token.text
        return client.transfer(
            self.amount, self.source, self.target, key=self.key, token=token, at=at, **more
        )


@dataclass
class Model:
    balances: dict = field(default_factory=lambda: {name: each[0] for name, each in ACCOUNTS.items()})
    versions: dict = field(default_factory=lambda: dict.fromkeys(ACCOUNTS, 1))
    references: set = field(default_factory=set)
    records: dict = field(default_factory=dict)

    def versions_of(self, source, target):
        return source, self.versions.get(source), target, self.versions.get(target)

    def apply(self, request):
        """The outcome, and whether it is a replay."""
        if not request.key and not request.token:
            return "missing-key", False
        body = (request.source, request.target, request.amount, request.reference)
        if request.key in self.records:
            first_body, outcome = self.records[request.key]
            return (outcome, True) if body == first_body else ("key-reused", False)
        outcome = self._decide(*body, request.token)
        if request.key and outcome not in ("invalid-request", "precondition-failed", "currency-mismatch"):
            self.records[request.key] = body, outcome
        return outcome, False

    def _decide(self, source, target, amount, reference, token):
        if source == target:
            return "invalid-request"
        if token and token.versions != self.versions_of(source, target):
            return "precondition-failed"
        if reference in self.references:
            return "reference-used"
        if source not in ACCOUNTS or target not in ACCOUNTS:
            return "unknown-account"
        if ACCOUNTS[source][1] != ACCOUNTS[target][1]:
            return "currency-mismatch"
        if self.balances[source] < amount:
            return "insufficient-funds"
        if self.balances[target] + amount > MAX:
            return "balance-overflow"
        for account, change in ((source, -amount), (target, amount)):
            self.balances[account] += change
            self.versions[account] += 1
        self.references |= {reference} - {None}
        return "done"


def explain(model, observed):
    """The model after an order of `observed` that it agrees with, or None."""
    if not observed:
        return model
    for position, (request, seen) in enumerate(observed):
        after = copy.deepcopy(model)
        if after.apply(request) == seen:
            if done := explain(after, observed[:position] + observed[position + 1 :]):
                return done
            if after == model:  # it changed nothing, so taking it later cannot help
                return None
    return None


def outcome_of(answer):
    return "done" if answer.status_code == 201 else answer.json()["type"].removeprefix("urn:onceward:")


def draw(chooser, client, model, sent, tokens):
    if sent and chooser.random() < 0.25:
        return chooser.choice(sent[-12:])
    (source,) = chooser.choices([*ACCOUNTS, "nobody"], [12, 12, 12, 0, 1, 1])
    weights = {"A": 12, "B": 12, "C": 12, "full": 6, "euro": 1, "nobody": 1} | {source: 1}
    (target,) = chooser.choices(list(weights), list(weights.values()))
    token = None
    if chooser.random() < 0.2 and source != target and "nobody" not in (source, target):
        tokens.append(token := Token(client.token(source, target), model.versions_of(source, target)))
    elif tokens and chooser.random() < 0.15:
        token = chooser.choice(tokens[-3:])
        source, target = token.versions[::2]
    reference = f"r{len(sent) // 8}" if chooser.random() < 0.3 else None
    keys = [f"k{len(sent)}", f"k{len(sent) - chooser.randint(1, 6)}", None]
    (key,) = chooser.choices(keys, [8, 2, 5 if token else 0.5])
    return Request(source, target, chooser.randint(1, 40), reference, key, token)


@pytest.mark.parametrize("count", [1, 2], ids=["one-server", "two-servers"])
def test_the_service_agrees_with_a_sequential_model(setup, serve, tenant, count):
    db, options = setup
    urls = [serve(*options, "--wait", "30s").url for _ in range(count)]
    seen = Counter()
    for seed in SEEDS:
        chooser, client = random.Random(seed * 10 + count), tenant(db, urls[0])
        for name, (balance, currency) in ACCOUNTS.items():
            client.open(name, balance, currency=currency)
        model, sent, tokens, recorded, done = Model(), [], [], {}, set()
        for number in range(BURSTS):
            size = chooser.randint(1, 8)
            for _ in range(size):
                sent.append(draw(chooser, client, model, sent, tokens))
            burst = sent[-size:]
            answers = together([partial(each.send, client, chooser.choice(urls)) for each in burst])
            outcomes = [(outcome_of(each), replayed(each)) for each in answers]
            observed = list(zip(burst, outcomes, strict=True))
            before, model = model, explain(model, observed)
            assert model, (seed, number, before, observed)
            for request, answer in zip(burst, answers, strict=True):
                if request.key and answer.status_code in (201, 402, 404, 409):
                    assert recorded.setdefault(request.key, answer.content) == answer.content
                if answer.status_code == 201:
                    done.add(answer.json()["id"])
            seen.update("replay" if again else outcome for outcome, again in outcomes)
        accounts = {each["id"]: (each["balance"], each["version"]) for each in client.listed("/accounts")}
        assert accounts == {name: (model.balances[name], model.versions[name]) for name in ACCOUNTS}
        assert {each["id"] for each in client.listed("/transfers")} == done
    assert len(seen) == 11, seen  # every outcome came up
    audit(db)
