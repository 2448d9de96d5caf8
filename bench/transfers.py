"""Loads and verifies any server that takes `POST /transfers {"from", "to", "amount"}`.

A correct answer is 201 with the same three members and an `id`. Each key has an amount of its own, so
the rows alone show whether a key moved money twice, and which answer belongs to which row.
"""

import json
import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import httpx
import psutil
import psycopg

from bench import wrk
from bench.harness import Incorrect, Sample, Settings
from tests.support.postgres import query
from tests.support.processes import Process

LOADS = ("spread", "hot", "replay", "one-connection")
OPENING_BALANCE = 10**15
ACCOUNT_PAIRS = 20_000
REPLAYED_KEYS = 256

Row = tuple[object, str, str, int]  # id, from, to, amount


def create_books(url: str, accounts: int) -> None:
    """The tables that every plain handler writes to. Accounts are named "1", "2" and so on."""
    query(
        url,
        f"""
        CREATE TABLE accounts (id text PRIMARY KEY, balance bigint NOT NULL);
        CREATE TABLE transfers (
            id bigserial PRIMARY KEY, source text NOT NULL, target text NOT NULL, amount bigint NOT NULL);
        INSERT INTO accounts SELECT n, {OPENING_BALANCE} FROM generate_series(1, {accounts}) n;
        """,
    )
    query(url, "VACUUM ANALYZE accounts")


def read_books(url: str) -> tuple[list[Row], dict[str, int]]:
    """The transfers and the balances in the tables of `create_books`."""
    with psycopg.connect(url) as connection:
        # One snapshot, because a request that the load abandoned may still commit.
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        transfers = connection.execute("SELECT id, source, target, amount FROM transfers").fetchall()
        return transfers, dict(connection.execute("SELECT id, balance FROM accounts").fetchall())


class TransferServer:
    """A running contestant. `books()` gives its transfers and balances; `replays=False` skips that load."""

    def __init__(
        self,
        process: Process,
        settings: Settings,
        books: Callable[[], tuple[Iterable[Row], Mapping[str, int]]],
        *,
        path: str = "/transfers",
        headers: Mapping[str, str] | None = None,
        replays: bool = True,
        first_serial: int = 1,
    ) -> None:
        self._process = process
        self._settings = settings
        self._books = books
        self._url = process.url + path
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        self._replays = replays
        self._replayed_serials = range(0)
        self._next_serial = first_serial
        self._requested: dict[int, tuple[str, str]] = {}
        self._answered: dict[int, str] = {}

    def processes(self) -> list[psutil.Process]:
        return self._process.family()

    def measure(self, load: str, seconds: int, *, connections: int | None = None) -> Sample | None:
        if load == "replay" and not self._replays:
            return None
        pairs = _account_pairs(self._settings.accounts, hot=load == "hot")
        if load == "replay" and not self._replayed_serials:
            self._send_originals(pairs)
        run = wrk.post(
            self._url,
            [f'{{"from":"{source}","to":"{target}","amount":{{serial}}}}' for source, target in pairs],
            headers=self._headers,
            first_serial=self._replayed_serials.start if load == "replay" else self._next_serial,
            cycle=len(self._replayed_serials) if load == "replay" else 0,
            connections=1 if load == "one-connection" else connections or self._settings.connections,
            seconds=seconds,
        )
        serials = self._replayed_serials if load == "replay" else self._take_serials(run.sent, pairs)
        outcomes = Counter(self._judge(status, body, serials) for status, body in run.answers)
        outcomes += Counter({"socket error": run.socket_errors})
        return Sample(outcomes.pop("correct", 0), run.seconds, dict(outcomes), run.p50_ms, run.p99_ms)

    def verify(self) -> None:
        transfers, balances = self._books()
        ids: dict[int, str] = {}
        expected = {str(account): OPENING_BALANCE for account in range(1, self._settings.accounts + 1)}
        for transfer_id, source, target, amount in transfers:
            if amount in ids:
                raise Incorrect(f"request {amount} moved money twice")
            if self._requested.get(amount) != (source, target):
                raise Incorrect(f"nobody asked for transfer {transfer_id}")
            ids[amount] = str(transfer_id)
            expected[source] -= amount
            expected[target] += amount
        if lost := self._answered.items() - ids.items():
            raise Incorrect(f"{len(lost)} acknowledged transfers are not in the database")
        if balances != expected:
            raise Incorrect("the balances do not follow from the transfers")

    def _take_serials(self, count: int, pairs: list[tuple[str, str]]) -> range:
        serials = range(self._next_serial, self._next_serial + count)
        self._next_serial = serials.stop
        self._requested.update((serial, pairs[serial % len(pairs)]) for serial in serials)
        return serials

    def _send_originals(self, pairs: list[tuple[str, str]]) -> None:
        """Complete the keys that the replay load repeats: enough that copies seldom meet."""
        serials = self._take_serials(max(REPLAYED_KEYS, 4 * self._settings.connections), pairs)
        with httpx.Client(headers=self._headers, timeout=wrk.TIMEOUT_SECONDS, trust_env=False) as client:
            for serial in serials:
                source, target = self._requested[serial]
                body = json.dumps({"from": source, "to": target, "amount": serial}, separators=(",", ":"))
                answer = client.post(
                    self._url, content=body, headers={"Idempotency-Key": wrk.key_for(serial)}
                )
                if self._judge(answer.status_code, answer.content, serials) != "correct":
                    raise Incorrect(f"a first request got {answer.status_code} {answer.text}")
        self._replayed_serials = serials

    def _judge(self, status: int, body: bytes, serials: range) -> str:
        if status != 201:
            return f"status {status}"
        try:
            answer = json.loads(body)
            transfer_id, serial, pair = str(answer["id"]), answer["amount"], (answer["from"], answer["to"])
        except ValueError, KeyError, TypeError:
            return "malformed body"
        is_repeat = serial in self._answered and serials != self._replayed_serials
        if is_repeat or serial not in serials or pair != self._requested[serial]:
            return "another request's answer"
        if self._answered.setdefault(serial, transfer_id) != transfer_id:
            raise Incorrect(f"request {serial} got two different answers")
        return "correct"


def _account_pairs(accounts: int, *, hot: bool) -> list[tuple[str, str]]:
    """The same for every contestant. The lower account pays, so that a plain handler cannot deadlock."""
    chooser = random.Random(0)
    pairs = [sorted(chooser.sample(range(1, accounts + 1), 2)) for _ in range(ACCOUNT_PAIRS)]
    return [(str(low), str(accounts if hot else high)) for low, high in pairs]
