"""Judges what clients saw against what the database finally holds. It shares no code with Onceward.

    python -m tests.cluster.faults.checker HISTORY.jsonl

The first line of a history is the books, and each other line is one request. Every transfer that a client
intends has an amount of its own, which ties an effect to its request without help from the server.
"""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator

DONE, NO_FUNDS, IN_FLIGHT, STALE, REUSED, UNAVAILABLE = 201, 402, 409, 412, 422, 503


def violations(books: dict, requests: list[dict]) -> list[tuple[str, str]]:
    """Each is a rule's name and the evidence."""
    rules = [_answers, _acknowledgements, _effects, _money, _statuses]
    return [found for rule in rules for found in rule(books, requests)]


def _answers(books: dict, requests: list[dict]) -> Iterator[tuple[str, str]]:
    answers, amounts, originals = defaultdict(set), defaultdict(set), Counter()
    for request in requests:
        if key := request["key"]:
            amounts[key].add(request["amount"])
            if request["status"] in (DONE, NO_FUNDS):
                answers[key].add((request["status"], request["amount"], request["body"]))
                originals[key] += not request["replayed"]
            elif request["status"] == STALE:  # not recorded, but a token never becomes valid again
                answers[key].add((STALE, None, None))
    for key, seen in answers.items():
        if len(seen) > 1:
            yield "one answer per key", f"{key} was told {seen}"
        elif originals[key] > 1:
            yield "one answer per key", f"{key} got {originals[key]} answers that were not marked as replays"
    for request in requests:
        if request["status"] == REUSED and len(amounts[request["key"]]) < 2:
            yield "one answer per key", f"{request['key']} was called reused, and was not"


def _acknowledgements(books: dict, requests: list[dict]) -> Iterator[tuple[str, str]]:
    by_id = {transfer["id"]: transfer for transfer in books["transfers"]}
    moved = {transfer["amount"] for transfer in books["transfers"]}
    for request in requests:
        status = request["status"]
        if status == DONE:
            transfer = by_id.get(json.loads(request["body"])["id"])
            if transfer is None or _order(transfer) != _order(request):
                yield "nothing acknowledged is lost", f"{request} left {transfer}"
        # Without a key, a 412 may be the retry of a success.
        elif status in (NO_FUNDS, STALE, REUSED) and request["key"] and request["amount"] in moved:
            yield "a refusal has no effect", f"{request} took effect"


def _effects(books: dict, requests: list[dict]) -> Iterator[tuple[str, str]]:
    senders = {_order(request): request for request in requests}
    by_key, by_token = Counter(), Counter()
    for transfer in books["transfers"]:
        if request := senders.get(_order(transfer)):
            by_key[request["key"]] += 1
            by_token[request["token"]] += 1
        else:
            yield "every effect was asked for", f"nobody sent {transfer}"
    for rule, counts in (("one effect per key", by_key), ("one winner per token", by_token)):
        yield from ((rule, f"{name} has {count}") for name, count in counts.items() if name and count > 1)


def _money(books: dict, requests: list[dict]) -> Iterator[tuple[str, str]]:
    due = dict(books["opening"])
    for transfer in books["transfers"]:
        due[transfer["from"]] -= transfer["amount"]
        due[transfer["to"]] += transfer["amount"]
    for account, balance in due.items():
        if (held := books["closing"].get(account)) != balance or balance < 0:
            yield "money is conserved", f"{account} holds {held}, and its transfers come to {balance}"


def _statuses(books: dict, requests: list[dict]) -> Iterator[tuple[str, str]]:
    for request in requests:
        settled_or_lost = request["status"] in (DONE, NO_FUNDS, STALE, REUSED, None)
        if not (
            settled_or_lost or (request["status"] in (IN_FLIGHT, UNAVAILABLE) and request["retry_after"])
        ):
            yield "a failure invites a retry", str(request)


def _order(transfer: dict) -> tuple[str, str, int]:
    return transfer["from"], transfer["to"], transfer["amount"]


def main(path: str) -> int:
    with open(path) as lines:
        books, *requests = map(json.loads, lines)
    found = violations(books, requests)
    for rule, count in Counter(rule for rule, _ in found).items():
        print(f"VIOLATED {count} times: {rule}. The first: {next(text for r, text in found if r == rule)}")
    print(f"{len(requests)} requests, {len(books['transfers'])} transfers, {len(found)} violations")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
