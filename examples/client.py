"""Pay over a network that loses answers, and be charged once. Run it with `python examples/client.py`."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx

from onceward.client import OutcomeUnknown, RetryTransport, key_of

charges = {}
# What befalls each request in turn. Once these run out, all goes well.
mishaps = ["answer lost", None, "answer lost", "token expired"]


class Shop(BaseHTTPRequestHandler):
    """Stands in for any API that honours Idempotency-Key."""

    def do_POST(self):
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        mishap = mishaps.pop(0) if mishaps else None
        if mishap == "token expired":
            self.answer(401, {"error": mishap})
            return
        key = self.headers["Idempotency-Key"]
        replayed = key in charges
        charge = charges.setdefault(key, {"charge": len(charges) + 1, **order})
        if mishap != "answer lost":
            self.answer(201, charge, replayed)

    def answer(self, status, document, replayed=False):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if replayed:
            self.send_header("Idempotent-Replayed", "true")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def pay(api):
    with httpx.Client(base_url=api, transport=RetryTransport(origins=[api], deadline=30)) as client:
        # The first answer is lost. The transport asks again under the same key.
        response = client.post("/charges", json={"amount": 100})
        print("Paid:", response.json(), "under key", key_of(response))

        # This answer is lost too, and the retry gets a 401, which says nothing about the first attempt.
        try:
            client.post("/charges", json={"amount": 250})
        except OutcomeUnknown as error:
            print("Unknown:", error)
            # Keep the key with the order. Any process can resume with it.
            response = client.post("/charges", json={"amount": 250}, headers={"Idempotency-Key": error.key})
            print("Resumed:", response.json())


if __name__ == "__main__":
    with HTTPServer(("127.0.0.1", 0), Shop) as shop:
        threading.Thread(target=shop.serve_forever, daemon=True).start()
        pay(f"http://127.0.0.1:{shop.server_port}")
        shop.shutdown()
    print("Charged:", [charge["amount"] for charge in charges.values()])
