"""An order and its event commit together, and a relay takes the event to a receiver that loses an answer.

python examples/outbox.py
"""

import json
import tempfile
import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from onceward import Message, Onceward
from onceward.hops.webhook import Webhook, new_secret


def receiver_for(warehouse):
    """Another service, with a database of its own. A real one also verifies the signature."""

    @warehouse.consumer("shipping", retention=timedelta(days=7))
    def ship(conn, message):
        conn.execute("INSERT INTO shipments VALUES (?)", [message.payload["data"]["order"]])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            outcome = ship.handle(Message(self.headers["webhook-id"], event))
            print("A duplicate." if outcome.replayed else "Shipped, and the answer is lost.")
            if outcome.replayed:
                self.send_response_only(204)
                self.end_headers()

    return ThreadingHTTPServer(("127.0.0.1", 0), Handler)


def main(shop, warehouse):
    for once, table in [(shop, "orders (id INTEGER PRIMARY KEY)"), (warehouse, "shipments (order_id)")]:
        once.migrate()
        once.atomic(lambda conn, table=table: conn.execute(f"CREATE TABLE {table}"))

    def place_order(conn):
        order_id = conn.execute("INSERT INTO orders DEFAULT VALUES").lastrowid
        shop.outbox.emit("order.placed", {"order": order_id}, stream=order_id)
        return order_id

    for _ in range(2):  # the retry is a replay, and emits nothing
        shop.run(place_order, scope="alice", operation="order", key="basket-7")

    with receiver_for(warehouse) as receiver:
        threading.Thread(target=receiver.serve_forever).start()
        with Webhook(f"http://127.0.0.1:{receiver.server_port}/", secret=new_secret()) as send:
            relay = shop.outbox.relay(send)
            relaying = threading.Thread(target=relay.run)
            relaying.start()
            while shop.outbox.stats().backlog:
                time.sleep(0.05)
            relay.stop()
            relaying.join()
        receiver.shutdown()

    shipments = warehouse.atomic(lambda conn: conn.execute("SELECT * FROM shipments").fetchall())
    print(f"Shipments: {len(shipments)}")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        Onceward(f"sqlite:///{folder}/shop.db") as shop,
        Onceward(f"sqlite:///{folder}/warehouse.db") as warehouse,
    ):
        main(shop, warehouse)
