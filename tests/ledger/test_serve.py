"""Starting, configuring and stopping the service."""

import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.ledger.served import audit, command, locked, problem, quick_command, sql
from tests.support.processes import accepts_connections, free_port, onceward_serve, wait_until

API_KEY = re.compile(r"API key: (\S+)")


def policy(server):
    return httpx.get(f"{server.url}/idempotency-policy", trust_env=False).json()


def test_the_first_run_prints_a_key_and_a_line_to_try(tmp_path, serve):
    server = serve(cwd=tmp_path)
    (curl,) = re.findall(r"curl .*", server.output)
    answers = [subprocess.check_output(f"{curl} -s --noproxy '*'", shell=True, text=True) for _ in range(2)]
    assert ["201 Created" in each for each in answers] == [True, True]
    assert ["idempotent-replayed: true" in each for each in answers] == [False, True]

    assert server.terminate() == 0
    server.start()
    (api_key,) = API_KEY.findall(server.output)
    accounts = httpx.get(
        f"{server.url}/accounts", headers={"Authorization": f"Bearer {api_key}"}, trust_env=False
    )
    assert {each["id"]: each["balance"] for each in accounts.json()["items"]} == {"A": 400, "B": 300}
    assert sql(f"sqlite:///{tmp_path}/onceward.db", "PRAGMA journal_mode") == [("wal",)]


def test_servers_that_start_together_make_one_first_tenant(db, spawn):
    servers = [spawn(onceward_serve("--db", db).start(wait=False)) for _ in range(4)]
    for server in servers:
        server.wait_ready()
    assert len(API_KEY.findall("".join(server.output for server in servers))) == 1
    assert sorted(sql(db, "SELECT id, balance FROM ledger_accounts")) == [("A", 500), ("B", 200)]


def test_a_database_with_a_tenant_gets_no_other(sqlite_url, serve):
    quick_command("tenants", "add", "acme", "--db", sqlite_url)
    assert "API key" not in serve("--db", sqlite_url).output
    assert quick_command("tenants", "list", "--db", sqlite_url) == "acme\tactive"


def test_options_are_read_from_the_environment(postgres_url, serve):
    env = {"DB": postgres_url, "RETENTION": " 2H ", "WAIT": "9s", "ISOLATION": "Serializable"}
    server = serve("--wait", "500ms", env={f"ONCEWARD_{name}": value for name, value in env.items()})
    told = policy(server)
    assert told["retention"]["seconds"] == 7200
    assert (told["concurrency"]["wait_seconds"], told["concurrency"]["isolation"]) == (0.5, "serializable")


def test_the_policy_gives_the_defaults(shared):
    told = policy(shared)
    assert (told["retention"]["seconds"], told["concurrency"]["wait_seconds"]) == (86400, 1)
    assert told.keys() >= {"key", "scope", "reuse", "replay", "outcomes"}


def test_a_url_may_name_several_hosts(postgres_url, serve, tenant):
    db = postgres_url.replace("@", f"@127.0.0.1:{free_port()},")
    assert tenant(db, serve("--db", db).url, A=500, B=0).transfer().status_code == 201


def test_tokens_hold_across_servers_and_a_rotation_of_the_secret(sqlite_url, serve, tenant):
    old = serve("--db", sqlite_url, env={"ONCEWARD_SECRET": "the old secret"})
    both = serve("--db", sqlite_url, "--secret", "new", "--secret", "the old secret")
    stored = serve("--db", sqlite_url)
    client = tenant(sqlite_url, old.url, A=500, B=0)
    token = client.token()
    problem(client.transfer(token=token, at=stored.url), 412, "precondition-failed")
    assert client.transfer(token=token, at=both.url).status_code == 201

    client.base_url = stored.url
    token = client.token()
    stored.restart()
    assert client.transfer(token=token).status_code == 201


def one_line(*arguments, **options):
    done = command(*arguments, **options)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--retention", "soon"], "--retention"),
        (["--wait", "5"], "500ms"),
        (["--workers", "0"], "--workers"),
        (["--isolation", "snapshot"], "serializable"),
        (["--secret", ""], "--secret"),
        (["--prot", "1"], "--port"),
        (["--db", "mysql://127.0.0.1/x"], "postgresql://"),
        (["--db", "sqlite:///no/such/folder/x.db"], "no/such/folder"),
        (["--db", "sqlite:///notes.txt"], "not a database"),
        (["--db", "postgresql://me:hunter2@127.0.0.1:{port}/x"], "127.0.0.1:{port}"),
        (["--db", "postgresql://me:hunter2@127.0.0.1:port/x"], "URL"),
    ],
    ids=str,
)
def test_a_bad_start_gets_one_line(tmp_path, options, cause):
    (tmp_path / "notes.txt").write_text("Not a database. " * 100)
    port = free_port()
    line = one_line("serve", "--port", 0, *(each.format(port=port) for each in options), cwd=tmp_path)
    assert cause.format(port=port) in line
    assert "hunter2" not in line


def test_a_bad_variable_and_a_missing_database_are_named(postgres_url, tmp_path):
    assert "ONCEWARD_PORT" in one_line("serve", env={"ONCEWARD_PORT": "http"}, cwd=tmp_path)
    assert "does not exist" in one_line("serve", "--port", 0, "--db", postgres_url + "x")


def test_a_port_in_use_does_not_spend_the_first_run(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in one_line("serve", "--port", taken.getsockname()[1], cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_the_printed_migrations_make_a_working_database(db, serve, tenant):
    for statement in quick_command("migrate", "--sql", "--db", db).split(";\n\n"):
        sql(db, statement)
    applied = sql(db, "SELECT * FROM onceward_migrations")
    assert "up to date" in quick_command("migrate", "--db", db)
    assert sql(db, "SELECT * FROM onceward_migrations") == applied
    assert tenant(db, serve("--db", db).url, A=500, B=0).transfer().status_code == 201


@pytest.mark.parametrize("count", [1, 2])
def test_sigterm_finishes_a_request_in_flight(db, serve, tenant, count):
    server = serve("--db", db, "--workers", count)
    client = tenant(db, server.url, A=500, B=0)
    form = b"from=A&to=B&amount=100"
    head = (
        f"POST /transfers HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {client.api_key}\r\n"
        f"Idempotency-Key: k\r\nExpect: 100-continue\r\nContent-Length: {len(form)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(head.encode())
        assert b" 100 " in connection.recv(1000)  # so the handler has begun
        with locked(db, client, "A"):
            connection.sendall(form)
            server.signal(signal.SIGTERM)
            wait_until(lambda: not accepts_connections(server.port), what="the port to close")
        assert b" 201 " in connection.recv(1000)
    assert server.wait() == 0
    assert sql(db, "SELECT amount FROM ledger_transfers") == [(100,)]
    assert "Traceback" not in server.output


def test_a_dead_worker_is_replaced_and_none_outlives_the_parent(db, serve, tenant):
    server = serve("--db", db, "--workers", 2)
    assert len(API_KEY.findall(server.output)) == 1
    wait_until(lambda: len(server.spawned()) == 2)
    for worker in server.spawned():
        worker.kill()
    client = tenant(db, server.url, A=500, B=0)
    with ThreadPoolExecutor(4) as threads:
        assert {each.status_code for each in threads.map(client.transfer, [1] * 20)} == {201}
    server.signal(signal.SIGKILL)
    wait_until(lambda: not accepts_connections(server.port), what="the orphans to stop")
    audit(db)
