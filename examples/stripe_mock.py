"""As much of Stripe's API as stripe_checkout.py needs, on loopback. It can lose answers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit


class MockStripe(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.intents = []
        self.answers = {}  # by idempotency key: the first request's form, and its answer
        self.answers_to_lose = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *raised):
        self.shutdown()
        self.server_close()

    def create(self, form):
        if form["payment_method"] == "pm_card_chargeDeclined":
            return 402, {"error": {"type": "card_error", "code": "card_declined", "message": "Declined."}}
        intent = {
            "object": "payment_intent",
            "id": f"pi_{len(self.intents) + 1}",
            "status": "succeeded",
            "amount": int(form["amount"]),
            "metadata": {"reference": form["metadata[reference]"]},
        }
        self.intents.append(intent)
        return 200, intent


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock, key = self.server, self.headers["Idempotency-Key"]
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        if key not in mock.answers:
            mock.answers[key] = form, mock.create(form)
        first_form, answer = mock.answers[key]
        if form != first_form:
            self.answer(400, {"error": {"type": "idempotency_error", "message": "Other parameters."}})
        elif mock.answers_to_lose:
            mock.answers_to_lose -= 1
        else:
            self.answer(*answer)

    def do_GET(self):
        query = dict(parse_qsl(urlsplit(self.path).query))["query"]
        found = [intent for intent in self.server.intents if intent["metadata"]["reference"] in query]
        self.answer(200, {"object": "search_result", "data": found, "has_more": False})

    def answer(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
