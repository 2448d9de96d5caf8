"""`onceward events` and `onceward serve --webhook`."""

import json
import re
import threading
import time
from contextlib import closing

import pytest
import standardwebhooks
from click.testing import CliRunner

from onceward import Onceward, SendFailed
from onceward.cli import main
from onceward.hops.webhook import new_secret
from tests.ledger.served import Tenant, replayed, sql
from tests.queues.receivers import OK, HttpReceiver, answer
from tests.support.processes import HOST, free_port, onceward_serve, wait_until


def events(*arguments, db, status=0):
    result = CliRunner().invoke(main, ["events", *arguments, "--db", db], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def refuse(event):
    raise SendFailed("Refused\x1b[2J.", final=True)


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "mysql"])
def test_an_operator_finds_resends_and_discards_parked_events(request, kind):
    db = request.getfixturevalue(f"{kind}_url")
    with Onceward(db) as once:
        once.migrate()
        assert "No events." in events("list", db=db)
        old = once.atomic(lambda conn: once.outbox.emit("old", {"text": "a\nb"}))
        once.outbox.relay(refuse, receiver_retention=0.02, timeout=0.019).drain()
        new, unwanted = (once.atomic(lambda conn: once.outbox.emit("new", 1)) for _ in range(2))
        once.outbox.relay(refuse).drain()
        time.sleep(0.03)

        assert [row["id"] for row in events("list", "--state", "PARKED", "--json", db=db)] == [
            old,
            new,
            unwanted,
        ]
        table = events("list", "--limit", "1", db=db)
        assert (len(table.splitlines()), old in table, "\x1b" in table) == (2, True, False)
        assert events("show", old, "--json", db=db)["data"] == {"text": "a\nb"}
        assert re.search(r"^state +parked$", events("show", old, db=db), re.MULTILINE)
        assert "no event with this id" in events("show", "evt_0", db=db, status=1)
        assert "Name the events" in events("resend", db=db, status=2)

        assert events("discard", unwanted, "--json", db=db) == [{"id": unwanted, "result": "discarded"}]
        assert "--force" in events("resend", "--all-parked", db=db, status=1)
        stats = events("stats", "--json", db=db)
        assert (stats["backlog"], stats["parked"]) == (1, 1)
        events("resend", old, "--force", db=db)
        sent = []
        once.outbox.relay(sent.append).drain()
        assert sorted(event.id for event in sent) == sorted([old, new])


def test_events_are_purged_without_a_relay(sqlite_url):
    with Onceward(sqlite_url, retention=0.001) as once:
        once.migrate()
        once.atomic(lambda conn: once.outbox.emit("sent"))
        once.outbox.relay(lambda event: None).drain()
        gone, kept = (once.atomic(lambda conn: once.outbox.emit("unsent")) for _ in range(2))
        once.outbox.discard(gone)
    time.sleep(0.01)
    assert events("purge", "--json", db=sqlite_url)["removed"] >= 1
    assert [row["id"] for row in events("list", "--json", db=sqlite_url)] == [kept]


def test_the_applications_own_sqlite_url_is_understood(sqlite_url):
    with Onceward(sqlite_url) as once:
        once.migrate()
    assert events("list", "--json", db=sqlite_url.replace(":", "+aiosqlite:", 1) + "?timeout=5") == []


def test_a_database_without_the_tables_gets_one_line(postgres_url):
    assert "migrate" in events("list", db=postgres_url, status=2)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_the_service_announces_each_transfer_through_an_outage_and_a_kill(request, kind, spawn):
    db, port = request.getfixturevalue(f"{kind}_url"), free_port()
    server = spawn(onceward_serve("--db", db, "--webhook", f"http://{HOST}:{port}/hook"))
    with closing(Tenant(db, server.url, A=500, B=0)) as tenant:
        transfers = [tenant.transfer(key="k").json(), tenant.transfer(reference="rent").json()]
        assert replayed(tenant.transfer(key="k"))
        assert tenant.transfer(1000).status_code == 402
    wait_until(lambda: sql(db, "SELECT 1 FROM onceward_outbox WHERE last_error IS NOT NULL"))
    server.restart()
    (secret,) = re.findall(r"whsec_\S+", server.output)

    refused = threading.Event()

    def refuse_first(request):
        first = not refused.is_set()
        refused.set()
        return answer(500) if first else OK

    with HttpReceiver(refuse_first, port) as receiver:
        wait_until(lambda: not events("stats", "--json", db=db)["backlog"], timeout_seconds=90)
    verify = standardwebhooks.Webhook(secret).verify
    by_key = {each.headers["idempotency-key"]: verify(each.body, each.headers) for each in receiver.received}
    assert len(receiver.received) == 3
    assert sorted(by_key.values(), key=lambda event: event["data"]["id"]) == [
        {"type": "transfer.completed", "data": transfer} for transfer in transfers
    ]
    assert server.terminate() == 0


def test_a_given_secret_signs_and_is_neither_shown_nor_stored(sqlite_url, spawn):
    secret = new_secret()
    with HttpReceiver() as receiver:
        env = {"ONCEWARD_WEBHOOK": receiver.url, "ONCEWARD_WEBHOOK_SECRET": secret}
        server = spawn(onceward_serve("--db", sqlite_url, env=env))
        with closing(Tenant(sqlite_url, server.url, A=500, B=0)) as tenant:
            tenant.transfer()
        (request,) = wait_until(lambda: receiver.received)
    assert standardwebhooks.Webhook(secret).verify(request.body, request.headers)["data"]["amount"] == 100
    assert "whsec_" not in server.output
    assert sql(sqlite_url, "SELECT * FROM ledger_webhook_secret") == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--webhook", "localhost"], "URL must read like"),
        (["--webhook", "http://127.0.0.1/", "--webhook-secret", "short"], "random bytes"),
        (["--webhook-secret", "whsec_" + "a" * 44], "without --webhook"),
    ],
)
def test_bad_webhook_options_stop_the_service_before_it_touches_anything(tmp_path, options, cause):
    result = CliRunner().invoke(main, ["serve", "--db", f"sqlite:///{tmp_path}/new.db", *options])
    assert (result.exit_code, cause in result.output, list(tmp_path.iterdir())) == (2, True, [])
