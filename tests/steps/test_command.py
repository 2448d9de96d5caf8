"""`onceward operations`"""

import asyncio
import json
from decimal import Decimal

import pytest
from click.testing import CliRunner

from onceward import OutcomeUnknown
from onceward.cli import main, operations
from tests.steps.payouts import WRITES, define, payout
from tests.steps.route_app import application
from tests.steps.test_routes import post


@pytest.fixture
def command(database):
    async def invoke(*arguments, answer=None):
        line = ["operations", *arguments, "--db", database.url]
        return await asyncio.to_thread(CliRunner().invoke, main, line, input=answer, catch_exceptions=False)

    return invoke


async def park(once, provider, *identities):
    run = define(once, payout(provider.charge, key_lifetime=None))
    for scope, key in identities:
        provider.faults = [TimeoutError]
        with pytest.raises(OutcomeUnknown):
            await run(scope=scope, key=key, payload={"iban": "private", "amount": Decimal("1.50")})
    return run


@pytest.mark.parametrize("driver", ["sqlite3", "psycopg", "sqlalchemy-pymysql"])
async def test_list_show_and_resolve(once, provider, command, monkeypatch):
    monkeypatch.setattr(operations, "_PAGE_ROWS", 2)
    assert (await command("list")).stderr == "No operations are parked.\n"
    identities = [("alice", "K"), ("alice", "k"), ("alice", "é'; --"), ("bob", "k"), ("bob", "z")]
    await park(once, provider, *identities)
    rows = json.loads((await command("list", "--json")).stdout)
    assert [(row["scope"], row["key"]) for row in rows] == identities
    assert [row["provider_key"] for row in rows] == provider.requests
    assert len((await command("list", "--scope", "bob", "--limit", "1")).stdout.splitlines()) == 2

    assert "Give --scope" in (await command("show", "k")).stderr
    shown = (await command("show", '"K"\r\n')).stdout
    assert "unrepeatable" in shown
    assert "private" not in shown
    shown = json.loads((await command("show", "K", "--data", "--json")).stdout)
    assert (shown["payload"]["amount"], shown["results"]) == ({"$decimal": "1.50"}, {"reserve": "done"})

    resolving = ["resolve", "K", "DONE", "--value", '\ufeff"ch_9"\r\n', "--if-version", shown["version"]]
    assert (await command(*resolving, answer="y\n")).exit_code == 0
    assert await once.complete() == 1
    assert (await once.look_up(scope="alice", operation="payout", key="K")).value == "ch_9"
    assert (await command("show", "K")).exit_code == 1


@pytest.mark.parametrize("driver", ["sqlite3"])
async def test_a_refused_resolution_says_why_and_changes_nothing(once, provider, command):
    await park(once, provider, ("alice", "k"))
    before = await once.unfinished()
    for arguments, message in [
        (["done"], "needs --value"),
        (["done", "--value", "ch_1"], "not valid JSON"),
        (["done", "--value", '{"$uuid": 1}'], "not valid JSON"),
        (["done", "--status", "200", "--yes"], "not an HTTP answer"),
        (["not-done", "--value", "1", "--yes"], "takes no value"),
        (["not-done", "--if-version", "0-0"], "has changed"),
        (["resume", "--yes"], "not safe to repeat"),
    ]:
        refused = await command("resolve", "k", *arguments)
        assert (refused.exit_code, message in refused.stderr) == (2, True), refused.stderr
    assert "Aborted" in (await command("resolve", "k", "not-done", answer="n\n")).stderr
    assert await once.unfinished() == before
    await command("resolve", "k", "not-done", "--yes")
    assert (await once.complete(), await once.effects()) == (1, WRITES)


@pytest.mark.parametrize("driver", ["aiosqlite"])
async def test_resolving_a_route(once, command):
    app = application(once.once)
    await post(app, status=502)
    assert "--status" in (await command("resolve", "k", "done", "--value", "{}", "--yes")).stderr
    await command("resolve", "k", "done", "--status", "201", "--value", '{"id": 7}', "--yes")
    retry = await post(app, status=502)
    assert (retry.status_code, retry.json(), retry.headers["idempotent-replayed"]) == (201, {"id": 7}, "true")
