"""The service as its users meet it: commands, and HTTP to a real process."""

import os
import sqlite3
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import psycopg
from click.testing import CliRunner

from onceward.cli import main
from tests.support.transport import PoolPerThread

NEW_KEY = object()


def command(*arguments, env=None, cwd=None):
    """`onceward ...` in a process of its own."""
    return subprocess.run(
        [sys.executable, "-m", "onceward", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=120,
    )


def quick_command(*arguments):
    """The same in this process, which spares the start-up. Gives the output of a success."""
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


def audit(db):
    assert "Audit passed" in quick_command("audit", "--db", db)


@contextmanager
def direct(db):
    """A connection that bypasses the service. It commits each statement, unless told to BEGIN."""
    if db.startswith("sqlite"):
        connection = sqlite3.connect(db.removeprefix("sqlite:///"), timeout=60, isolation_level=None)
    else:
        connection = psycopg.connect(db, autocommit=True)
    with closing(connection):
        yield connection


def sql(db, statement):
    with direct(db) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


@contextmanager
def locked(db, tenant, account):
    """Holds up transfers that touch the account; on SQLite, all of them."""
    with direct(db) as connection:
        if db.startswith("sqlite"):
            connection.execute("BEGIN IMMEDIATE")
        else:
            connection.execute("BEGIN")
            connection.execute(
                "SELECT FROM ledger_accounts a JOIN ledger_tenants t ON t.id = a.tenant_id "
                "WHERE t.name = %s AND a.id = %s FOR UPDATE OF a",
                [tenant.name, account],
            )
        yield


def together(calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return [future.result() for future in [threads.submit(call) for call in calls]]


def problem(response, status, code):
    """Asserts a problem document, and gives its detail."""
    assert (response.status_code, response.json().get("type")) == (status, f"urn:onceward:{code}"), (
        response.text
    )
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()["detail"]


def replayed(response):
    return response.headers.get("idempotent-replayed") == "true"


class Tenant(httpx.Client):
    """A new tenant of the database `db`, as a client of the server at `url`."""

    def __init__(self, db, url, **balances):
        self.db, self.name = db, f"tenant-{uuid.uuid4().hex[:8]}"
        super().__init__(base_url=url, timeout=60, trust_env=False, transport=PoolPerThread())
        self.use(quick_command("tenants", "add", self.name, "--db", db))
        for account, balance in balances.items():
            self.open(account, balance)

    def use(self, api_key):
        self.api_key = api_key
        self.headers["Authorization"] = f"Bearer {api_key}"

    def open(self, account, balance, **more):
        return self.post("/accounts", json={"id": account, "balance": balance, **more}).raise_for_status()

    def transfer(self, amount=100, source="A", target="B", *, key=NEW_KEY, token=None, at="", **more):
        """`at` is the URL of another server."""
        headers = {"Idempotency-Key": str(uuid.uuid4()) if key is NEW_KEY else key}
        headers["Transfer-Precondition"] = token
        return self.post(
            f"{at}/transfers",
            json={"from": source, "to": target, "amount": amount, **more},
            headers={name: value for name, value in headers.items() if value is not None},
        )

    def token(self, source="A", target="B"):
        answer = self.post("/transfer-preconditions", json={"from": source, "to": target})
        return answer.raise_for_status().json()["token"]

    def listed(self, path, **parameters):
        items = []
        while True:
            page = self.get(path, params=parameters).raise_for_status().json()
            items += page["items"]
            if page["next"] is None:
                return items
            parameters["cursor"] = page["next"]

    def balances(self):
        return {account["id"]: account["balance"] for account in self.listed("/accounts")}
