"""A small payments API on SQLite, whose habits and faults are switched on by name.

As a script, `api.py PORT DATABASE TRAIT...`, it is the server for --command. It imports only the standard
library, so that it restarts quickly.
"""

import contextlib
import json
import select
import sqlite3
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS payments (id INTEGER PRIMARY KEY, caller, amount, reference, visible_at);
CREATE TABLE IF NOT EXISTS records (key PRIMARY KEY, fingerprint, answer);
CREATE TABLE IF NOT EXISTS leases (key PRIMARY KEY, until);
"""
PAGE_SIZE = 4


class Api(ThreadingHTTPServer):
    request_queue_size = 64
    daemon_threads = False

    def __init__(self, traits, port=0, database=":memory:"):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.traits = set(traits)
        self.db = sqlite3.connect(database, check_same_thread=False, isolation_level=None)
        self.db.executescript(SCHEMA)
        self.db_lock = threading.RLock()
        self.key_locks = {}
        self.requests = []
        self.elsewhere = None  # Where the "redirects" and "pages_elsewhere" traits point.

    def sql(self, statement, *parameters):
        with self.db_lock:
            return self.db.execute(statement, parameters).fetchall()

    @contextlib.contextmanager
    def transaction(self):
        with self.db_lock:
            self.sql("BEGIN")
            yield
            self.sql("COMMIT")

    def reads_since_the_first_write(self):
        methods = [method for method, _ in self.requests]
        return methods[methods.index("POST") :].count("GET") if "POST" in methods else 0

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def has(self, trait):
        return trait in self.server.traits

    def reply(self, status, document, **headers):
        content = json.dumps(document).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content)

    def client_is_gone(self, wait_seconds=0):
        return bool(select.select([self.connection], [], [], wait_seconds)[0])

    def do_GET(self):
        api = self.server
        api.requests.append((self.command, self.headers))
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        rows = api.sql("SELECT id, amount, caller FROM payments WHERE visible_at <= ?", time.time())
        # The first payment is late by a number of reads, so that a checker that stalls still sees it late.
        if self.has("late") and api.reads_since_the_first_write() < 6:
            rows = []
        if self.has("private_lists"):
            rows = [row for row in rows if row[2] == self.headers["Authorization"]]
        items = [{"id": row[0]} for row in rows]
        start = int(query.get("cursor") or query.get("starting_after") or 0)
        page, end = items[start : start + PAGE_SIZE], start + PAGE_SIZE
        more = end < len(items)
        if url.path == "/link":
            return self.reply(200, page, **({"Link": f'</link?cursor={end}>; rel="next"'} if more else {}))
        balance = 10**20 - sum(row[1] for row in rows)
        documents = {
            "/count": len(rows),
            "/list": items,
            "/entries": items * 2,
            "/cursor": {"items": page, "next": str(end) if more else None},
            "/url": {"data": page, "links": {"next": f"{api.url}/url?cursor={end}" if more else None}},
            "/has-more": {"data": page, "has_more": more},
            "/total": {"results": page, "count": len(items)},
            "/one-page": page,
            "/account": {"id": "A", "balance": balance, "version": len(rows)},
            "/decimal": {"wallet": {"available": f"{sum(row[1] for row in rows) / 100:.2f}", "held": 3}},
            "/clock": time.time_ns(),
            "/still": 7,
            "/pages-elsewhere": {"items": [1], "next": api.elsewhere},
        }
        return self.reply(200, documents[url.path]) if url.path in documents else self.reply(404, {})

    def do_POST(self):
        api = self.server
        with api.db_lock:
            api.requests.append((self.command, self.headers))
            number = len(api.requests)
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        if not raw:
            return None
        self.body = json.loads(raw) if raw.startswith(b"{") else dict(parse_qsl(raw.decode()))
        self.caller = self.headers["Authorization"]
        key = self.headers["X-Request-Key" if self.has("own_header") else "Idempotency-Key"]
        if self.has("redirects"):
            return self.reply(307, {}, Location=api.elsewhere)
        if self.has("rate_limited") and number % 7 == 0:
            return self.reply(429, {})
        if self.has("fixed_amount") and self.body["amount"] != 5:
            return self.reply(422, {"error": "the amount must be 5"})
        if self.has("short_of_funds") and len(api.sql("SELECT 1 FROM payments")) >= 4:
            return self.reply(402, {"error": "insufficient funds"})
        if key is None and self.has("body_as_key"):
            key = raw.hex()
        if key is None and self.has("null_key"):
            key = "null"
        if key is None and not self.has("optional_key"):
            if self.has("works_then_refuses"):
                self.pay()
            return self.reply(400, {"error": "no key"})
        if key and self.has("quoted_keys") and not (key[0] == key[-1] == '"'):
            return self.reply(400, {"error": "not a string"})
        if key and (len(key) > 255 or key.count('"') == 1):
            if self.has("ignores_bad_keys"):
                key = None
            elif self.has("shortens_keys"):
                key = key[:255]
            elif not self.has("any_key"):
                return self.reply(400, {"error": "bad key"})
        if key is None or self.has("ignores_keys"):
            return self.answer(201, self.pay())
        return self.keyed(key, raw)

    def keyed(self, key, raw):
        api = self.server
        fingerprint = raw.decode() if self.has("raw_fingerprint") else json.dumps(self.body, sort_keys=True)
        if self.has("finds_by_body"):
            key = fingerprint
        if self.has("body_in_key"):
            key += fingerprint
        if not self.has("shared_keys"):
            key += str(self.caller)
        lock = threading.Lock() if self.has("no_lock") else api.key_locks.setdefault(key, threading.Lock())
        if not lock.acquire(blocking=not self.has("conflicts")):
            return self.reply(409, {"error": "in flight"})
        try:
            status, document = self.run_once(key, fingerprint)
            self.answer(status, document)
            if self.has("lingers"):
                time.sleep(0.1)  # As middleware does that frees its lock after the answer has left.
            if self.has("forgets_on_reset") and self.client_is_gone(10):
                self.connection.recv(1)
        except ConnectionResetError:
            if self.has("forgets_on_reset"):
                api.sql("DELETE FROM records WHERE key = ?", key)
        finally:
            lock.release()

    def run_once(self, key, fingerprint):
        api = self.server
        for recorded, answer in api.sql("SELECT fingerprint, answer FROM records WHERE key = ?", key):
            if recorded != fingerprint and not self.has("no_fingerprint"):
                if self.has("mismatch_forgets"):
                    api.sql("DELETE FROM records WHERE key = ?", key)
                status = 400 if self.has("mismatch_400") else 409 if self.has("mismatch_409") else 422
                return status, {"error": "key reused"}
            if self.has("refuses_retries"):
                return 409, {"error": "duplicate"}
            if self.has("repeats_behind_replay"):
                self.pay()
            return 200 if self.has("replays_200") else 201, json.loads(answer)
        reference = self.body.get("reference")
        for (earlier,) in api.sql(
            "SELECT id FROM payments WHERE reference = ? AND caller IS ?", reference, self.caller
        ):
            return (
                (200, {"id": earlier}) if self.has("returns_existing") else (409, {"error": "reference used"})
            )
        if self.has("leases"):
            if api.sql("SELECT 1 FROM leases WHERE key = ? AND until > ?", key, time.time()):
                return 409, {"error": "in flight"}
            api.sql(
                "REPLACE INTO leases VALUES (?, ?)", key, time.time() + (999 if self.has("stuck") else 1.5)
            )
        time.sleep(0.15 if self.has("slow") else 0.003)
        return 201, self.commit(key, fingerprint)

    def commit(self, key, fingerprint):
        def record(document):
            self.server.sql("REPLACE INTO records VALUES (?, ?, ?)", key, fingerprint, json.dumps(document))

        if self.has("record_first"):
            record(document := {"id": uuid.uuid4().hex})
            time.sleep(0.001)
            self.pay()
        elif self.has("split_commit"):
            document = self.pay()
            time.sleep(0.001)  # About one round trip to a key store.
            record(document)
        else:
            with self.server.transaction():
                document = self.pay()
                time.sleep(0.001)
                if not (self.has("cancels") and self.client_is_gone()):
                    record(document)
        return document

    def pay(self):
        api = self.server
        visible_at = time.time() + (0.15 if self.has("late") else 0)
        values = self.caller, int(self.body["amount"]), self.body.get("reference"), visible_at
        [(number,)] = api.sql("INSERT INTO payments VALUES (NULL, ?, ?, ?, ?) RETURNING id", *values)
        if self.has("mute"):
            return {"ok": True}
        return {"id": number, "amount": self.body["amount"]}

    def answer(self, status, document):
        if self.has("volatile"):
            document |= {"request_id": uuid.uuid4().hex, "served": time.time(), "edge_id": uuid.uuid4().hex}
        if self.has("live_balance"):
            document |= {"balance": len(self.server.sql("SELECT 1 FROM payments"))}
        if self.has("echoes"):
            document |= {"you": self.caller, "bare": self.caller.split()[-1], "client_secret": "cs_hidden"}
        self.reply(status, document)


if __name__ == "__main__":
    Api(sys.argv[3:], int(sys.argv[1]), sys.argv[2]).serve_forever()
