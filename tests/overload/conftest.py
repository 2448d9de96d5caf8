import contextlib
import resource

import psycopg
import pytest

from bench import usage
from onceward import Onceward
from tests.ledger.served import Tenant, command
from tests.overload.crowd import Client
from tests.support.postgres import query
from tests.support.processes import onceward_serve, uvicorn

OPEN_FILES = 8192
TENANTS = {"alice": ("hot", "cold"), "bob": ("own",)}
BOOKS = """
CREATE TABLE accounts (id text PRIMARY KEY, uses bigint NOT NULL DEFAULT 0);
CREATE TABLE ledger_transfers (id bigserial PRIMARY KEY, tenant text NOT NULL, amount bigint NOT NULL);
INSERT INTO accounts VALUES ('hot'), ('cold'), ('own');
"""


class Site:
    def __init__(self, name, db, process, api_keys):
        self.name, self.db, self.process, self._api_keys = name, db, process, api_keys
        self._idle_bytes = usage.peak_rss_bytes(process.family())

    def client(self, account):
        (tenant,) = (name for name, accounts in TENANTS.items() if account in accounts)
        return Client(self.process.port, self._api_keys[tenant], account)

    @property
    def growth_mb(self):
        return (usage.peak_rss_bytes(self.process.family()) - self._idle_bytes) / 1e6

    @contextlib.contextmanager
    def locked(self, account):
        table = "ledger_accounts" if self.name == "service" else "accounts"
        with psycopg.connect(self.db) as connection:
            connection.execute(f"SELECT FROM {table} WHERE id = %s FOR UPDATE", [account])
            yield

    def sessions_waiting_for_locks(self):
        waiting = (
            "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        )
        return len(query(self.db, waiting))

    def verify(self, replies):
        """One row for each success, and none for a refusal."""
        rows = query(self.db, "SELECT amount, id FROM ledger_transfers")
        served = {(reply.amount, reply.document["id"]) for reply in replies if reply.status == 201}
        unknown = {r.amount for r in replies if r.document.get("type") == "urn:onceward:outcome-unknown"}
        assert len(rows) == len(dict(rows))
        assert served <= set(rows)
        assert {amount for amount, _ in set(rows) - served} <= unknown
        for reply in replies:
            assert reply.status == 201 or (
                reply.status in (409, 503) and int(reply.headers["retry-after"]) > 0
            )
        assert "Traceback" not in self.process.output
        if self.name == "service":
            assert "Audit passed" in command("audit", "--db", self.db).stdout


@pytest.fixture(autouse=True)
def open_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, OPEN_FILES), hard))


@pytest.fixture(params=["service", "middleware"])
def site(request, postgres_url, spawn):
    if request.param != "service":
        query(postgres_url, BOOKS)
        with Onceward(postgres_url) as once:
            once.migrate()
        options = ["--factory", "--timeout-keep-alive", 300]
        app = uvicorn(f"tests.overload.apps:{request.param}", *options, env={"DATABASE_URL": postgres_url})
        return Site(request.param, postgres_url, spawn(app), {name: name for name in TENANTS})
    # A long wait also lengthens the service's deadline, which a busy machine needs.
    process, api_keys = spawn(onceward_serve("--db", postgres_url, "--wait", "60s")), {}
    for name, accounts in TENANTS.items():
        balances = {account + end: 10**15 for account in accounts for end in ("", "-payee")}
        with contextlib.closing(Tenant(postgres_url, process.url, **balances)) as tenant:
            api_keys[name] = tenant.api_key
    return Site("service", postgres_url, process, api_keys)
