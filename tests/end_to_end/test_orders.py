"""Client, API, outbox, RabbitMQ, consumer, steps and provider, while any of them may die or lose an answer.

The seed fixes the faults and their order, though not what each one happens to interrupt.
ONCEWARD_TEST_SEED and ONCEWARD_TEST_ROUNDS give other and longer runs.
"""

import json
import os
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from onceward import Onceward, OutcomeUnknown
from onceward.client import RetryTransport
from tests.end_to_end.shop import TABLES
from tests.queues.receivers import HttpReceiver, answer, depth
from tests.support.postgres import query
from tests.support.processes import Process, wait_until

SEED = int(os.environ.get("ONCEWARD_TEST_SEED", "1"))
ROUNDS = int(os.environ.get("ONCEWARD_TEST_ROUNDS", "1"))
COMMIT = b"COMMIT\0"  # and not READ COMMITTED
CUSTOMERS = 4
PATIENCE_S = 180


class Provider:
    """Charges once for each key, and loses some of its answers."""

    def __init__(self):
        self.charges, self.requests = {}, 0
        self.before_answering = []
        self._chance, self._lock = random.Random(SEED), threading.Lock()

    def __call__(self, request):
        order = json.loads(request.body)
        with self._lock:
            self.requests += 1
            charge = (order["id"], f"ch_{len(self.charges)}", order["amount"])
            _, id, _ = self.charges.setdefault(request.headers["idempotency-key"], charge)
            lost = self._chance.random() < 0.1
            interruption = self.before_answering and self.before_answering.pop()
        if interruption:
            interruption()
        return b"" if lost else answer(200, body=json.dumps({"id": id}).encode())


def keep_ordering(url, customer, stop):
    """Every customer uses the same keys. Gives the orders that the API accepted."""
    accepted = []
    transport = RetryTransport(origins=[url], deadline=3)
    with httpx.Client(base_url=url, transport=transport, headers={"X-Customer": customer}) as client:
        give_up_s = time.monotonic() + PATIENCE_S
        while True:
            number = len(accepted)
            order = {"reference": f"basket-{number}", "amount": 100 + number}
            try:
                response = client.post("/orders", json=order, headers={"Idempotency-Key": f"key-{number}"})
            except OutcomeUnknown, httpx.TransportError:
                response = None
            if response is None or response.status_code in (409, 503):
                assert time.monotonic() < give_up_s
                continue  # the same intent, under the same key
            assert response.status_code == 201, response.text
            accepted.append(response.json())
            give_up_s = time.monotonic() + PATIENCE_S
            if stop.wait(0.4):
                return accepted


class Node:
    """One process, and the proxies through which it reaches the database and the broker."""

    def __init__(self, role, spawn, proxy, postgres_url, rabbitmq_url, provider_url):
        self.database, self.broker, self._starts = proxy(postgres_url), proxy(rabbitmq_url), 1
        env = {"DATABASE_URL": self.database.url, "AMQP_URL": self.broker.url, "PROVIDER_URL": provider_url}
        command = [sys.executable, "-m", "tests.end_to_end.shop", role, "{port}"]
        self.process = Process(command, env=env, ready=None if role == "api" else self._has_started)
        spawn(self.process)

    def _has_started(self):
        return self.process.output.splitlines().count("ready") >= self._starts

    def restart(self):
        self._starts += 1
        self.process.restart()

    def kill_at(self, sprung):
        wait(sprung)
        self.restart()


def wait(event):
    assert event.wait(PATIENCE_S), "no traffic met the fault"


@pytest.mark.timeout(ROUNDS * 600)
def test_every_accepted_order_is_charged_once(postgres_url, rabbitmq_url, spawn, proxy):
    query(postgres_url, TABLES)
    provider, chance, stop = Provider(), random.Random(SEED), threading.Event()
    with Onceward(postgres_url) as once, HttpReceiver(provider) as provider_server:
        once.migrate()
        api, relay, worker = (
            Node(role, spawn, proxy, postgres_url, rabbitmq_url, provider_server.url)
            for role in ("api", "relay", "worker")
        )
        front = proxy(api.process.url)

        def kill_during_a_charge():
            killed = threading.Event()
            provider.before_answering.append(lambda: (worker.process.kill(), killed.set()))
            worker.kill_at(killed)

        def skip():
            return chance.randrange(3)

        faults = [
            lambda: wait(front.cut_after(b"POST /orders", skip=skip())),
            lambda: wait(front.cut_after(b'"reference"', skip=skip())),
            lambda: wait(relay.broker.cut_after(b'"reference"', skip=skip())),
            lambda: relay.kill_at(relay.broker.cut_after(b'"reference"', skip=skip())),
            lambda: api.kill_at(api.database.cut_after(COMMIT, skip=skip())),
            worker.broker.cut,
            kill_during_a_charge,
        ]
        for node in (api, relay, worker):
            faults += [
                node.restart,
                lambda node=node: wait(node.database.cut_before(COMMIT, skip=skip())),
                lambda node=node: wait(node.database.cut_after(COMMIT, skip=skip())),
            ]

        with ThreadPoolExecutor(CUSTOMERS) as threads:
            customers = [threads.submit(keep_ordering, front.url, f"c{n}", stop) for n in range(CUSTOMERS)]
            try:
                for _ in range(ROUNDS):
                    for fault in chance.sample(faults, len(faults)):
                        time.sleep(chance.uniform(0, 0.4))
                        fault()
            finally:
                stop.set()
            accepted = [order for customer in customers for order in customer.result()]

        def settled():
            receipts = {id for (id,) in query(postgres_url, "TABLE receipts")}
            waiting = once.outbox.stats().backlog or depth(rabbitmq_url, "orders")[0] or once.unfinished()
            return not waiting and receipts >= {order["id"] for order in accepted}

        wait_until(settled, timeout_seconds=PATIENCE_S, what="every accepted order to have its receipt")
        attempts = query(postgres_url, "SELECT attempts FROM onceward_outbox")

    ids = Counter(order["id"] for order in accepted)
    rows = [(order["id"], order["customer"], order["reference"], order["amount"]) for order in accepted]
    assert sorted(query(postgres_url, "TABLE orders")) == sorted(rows)
    charges = sorted(provider.charges.values())
    assert [(id, amount) for id, _, amount in charges] == sorted((row[0], row[3]) for row in rows)
    assert sorted(query(postgres_url, "TABLE payments")) == [(id, charge) for id, charge, _ in charges]
    for table in ("reservations", "receipts"):
        assert Counter(id for (id,) in query(postgres_url, f"TABLE {table}")) == ids
    assert (len(attempts), depth(rabbitmq_url, "dead")[0]) == (len(accepted), 0)
    # Or the faults proved nothing.
    assert provider.requests > len(charges)
    assert max(attempts) > (1,)
    print(f"{len(accepted)} orders, {ROUNDS * len(faults)} faults, {provider.requests} calls to the provider")
