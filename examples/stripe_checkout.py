"""Charge a card through Stripe and keep an order in step with it, whatever fails in between.

Run it with `python examples/stripe_checkout.py`. It talks only to the mock in stripe_mock.py.
"""

import tempfile
import time

import stripe
from stripe_mock import MockStripe

from onceward import Onceward, OutcomeUnknown


def define_checkout(once, client):
    @once.steps("checkout", lease=120)  # longer than the 80 s for which Stripe's client waits
    def checkout(op, order):
        def open_order(conn):
            sql = "INSERT INTO orders (customer, cents, state) VALUES (?, ?, 'open')"
            return conn.execute(sql, (op.scope, order["cents"])).lastrowid

        def charge(key):
            intent = {
                "amount": order["cents"],
                "currency": "usd",
                "payment_method": order["card"],
                "confirm": True,
                "off_session": True,
                "metadata": {"reference": key},  # outlives Stripe's memory of the key
            }
            try:
                return summary(client.v1.payment_intents.create(intent, {"idempotency_key": key}))
            except stripe.CardError:  # an answer, unlike a timeout, so it is recorded as one
                return {"state": "declined", "payment": None}

        def close_order(conn):
            sql = "UPDATE orders SET state = ?, payment = ? WHERE id = ?"
            conn.execute(sql, (paid["state"], paid["payment"], order_id))
            return {"order": order_id, **paid}

        order_id = op.atomic("open", open_order)
        paid = op.call("charge", charge)
        return op.atomic("close", close_order)

    return checkout


def summary(intent):
    return {"state": intent.status, "payment": intent.id}


def reconcile(once, client):
    """For operations parked once Stripe may have forgotten their keys. Its search has caught up by then."""
    for parked in once.unfinished(parked=True, operation="checkout"):
        if parked.reason == "key-expired":
            query = f"metadata['reference']:'{parked.provider_key}'"
            found = client.v1.payment_intents.search({"query": query}).data
            if found:
                once.resolve(parked, "done", summary(found[0]))
            else:
                once.resolve(parked, "not-done")


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        MockStripe() as mock,
        Onceward(f"sqlite:///{folder}/shop.db") as once,
    ):
        client = stripe.StripeClient("sk_test_mock", base_addresses={"api": mock.url}, max_network_retries=0)
        once.migrate()
        once.atomic(
            lambda conn: conn.execute(
                "CREATE TABLE orders (id INTEGER PRIMARY KEY, customer, cents, state, payment)"
            )
        )
        checkout = define_checkout(once, client)

        def buy(key, cents, card="pm_card_visa"):
            try:
                outcome = checkout(scope="alice", key=key, payload={"cents": cents, "card": card})
                print(f"{key}: {outcome.value}{' (replayed)' if outcome.replayed else ''}")
            except OutcomeUnknown:
                print(f"{key}: unknown")

        buy("paid", 100)
        buy("paid", 100)
        buy("declined", 200, card="pm_card_chargeDeclined")

        mock.answers_to_lose = 1
        buy("retried", 300)
        buy("retried", 300)

        mock.answers_to_lose = 1
        buy("abandoned", 400)
        with once.completer(interval=0.1):
            while once.unfinished():
                time.sleep(0.1)
        buy("abandoned", 400)

        mock.answers_to_lose = 1
        buy("forgotten", 500)
        mock.answers.clear()  # a day passes, for Stripe and for the database
        once.atomic(lambda conn: conn.execute("UPDATE onceward_leases SET repeat_until_ms = 1"))
        buy("forgotten", 500)
        reconcile(once, client)
        buy("forgotten", 500)

        print("Charged:", [intent["amount"] for intent in mock.intents])


if __name__ == "__main__":
    main()
