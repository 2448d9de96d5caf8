"""The applications under test, and their workers."""

import sys
from urllib.parse import urlsplit

import httpx

from tests.ledger.served import command
from tests.support.postgres import query
from tests.support.processes import HOST, Process
from tests.support.proxy import Proxy


class Service:
    """`onceward serve`"""

    transfers = "SELECT id, from_id, to_id, amount FROM ledger_transfers"
    balances = "SELECT id, balance FROM ledger_accounts"

    def set_up(self, url):
        done = command("tenants", "add", "faults", "--db", url)
        assert done.returncode == 0, done.stderr
        self.credential = f"Bearer {done.stdout.strip()}"

    def open_accounts(self, url, worker_url, balances):
        with httpx.Client(headers={"Authorization": self.credential}, timeout=60, trust_env=False) as client:
            for name, balance in balances.items():
                client.post(
                    f"{worker_url}/accounts", json={"id": name, "balance": balance}
                ).raise_for_status()

    def arguments(self, number):
        # At either isolation level the promise is the same.
        isolation = "serializable" if number == 2 else "read-committed"
        return ["onceward", "serve", "--port", "{port}", "--isolation", isolation]


class Orm:
    """FastAPI and SQLAlchemy. One worker is async, on asyncpg, and the others are sync, on psycopg."""

    transfers = "SELECT id, source, target, amount FROM transfers"
    balances = "SELECT id, balance FROM accounts"
    credential = "alice"

    def set_up(self, url):
        from tests.cluster.faults.orm_app import create_tables

        create_tables(url)

    def open_accounts(self, url, worker_url, balances):
        statement = "INSERT INTO accounts SELECT *, 1 FROM unnest(%s::text[], %s::bigint[])"
        query(url, statement, [list(balances), list(balances.values())])

    def arguments(self, number):
        factory = f"tests.cluster.faults.orm_app:{'async_app' if number == 1 else 'sync_app'}"
        return ["uvicorn", "--factory", factory, "--host", HOST, "--port", "{port}", "--no-access-log"]


TARGETS = {"service": Service, "orm": Orm}


class Worker:
    """The first reaches the database directly. The others have a proxy in front of each node."""

    def __init__(self, stack, number, target, cluster, database, bug):
        self.wires = {node: stack.enter_context(Proxy(node.url)) for node in cluster.nodes if number}
        hosts = [urlsplit(self.wires.get(node, node).url).netloc.partition("@")[2] for node in cluster.nodes]
        self.process = Process(
            [sys.executable, "-m", "tests.cluster.faults.worker", *target.arguments(number)],
            env={"ONCEWARD_DB": f"postgresql://postgres@{','.join(hosts)}/{database}", "PLANTED_BUG": bug},
        )
        stack.callback(self.process.close)

    def restart(self, clock_offset_seconds=0):
        self.process.kill()
        self.process.env["CLOCK_OFFSET_SECONDS"] = str(clock_offset_seconds)
        self.process.start(wait=False)
