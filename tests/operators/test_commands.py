import json
import subprocess
import sys

import pytest

from onceward import Answer
from tests.databases.engines import Engine, holding
from tests.operators.records import complete, put_in_state, stop_purging

sqlite_only = pytest.mark.parametrize("engine", ["sqlite"], indirect=True)


def as_json(engine, *arguments, status=0):
    result = engine.cli("keys", *arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def test_list_prints_the_same_keys_as_a_table_and_as_json(once, engine):
    assert as_json(engine, "list") == []
    complete(once, [("alice", "pay", "one"), ("alice", "pay", "two"), ("bob", "http", "one")], "private")
    put_in_state(engine, "two", "parked")
    expected = [["alice", "pay", "one", "completed"], ["alice", "pay", "two", "parked"]]
    table = engine.cli("keys", "list", "--scope", "alice").stdout
    assert [line.split()[:4] for line in table.splitlines()] == [
        ["SCOPE", "OPERATION", "KEY", "STATE"],
        *expected,
    ]
    assert [list(row.values())[:4] for row in as_json(engine, "list", "--limit", "2")] == expected
    assert [row["key"] for row in as_json(engine, "list", "--state", "PARKED")] == ["two"]
    assert "private" not in table + str(as_json(engine, "list"))


def test_show_finds_a_key_in_any_scope_and_prints_its_answer_only_on_request(once, engine):
    complete(once, [("alice", "http", "k")], Answer(402, [("x", "y")], b"private"))
    complete(once, [("bob", "http", "k")], Answer(200, [], b"\xff"))
    complete(once, [("bob", "job", "k")], {"sum": 3})
    assert [(row["scope"], row["status"]) for row in as_json(engine, "show", "k")] == [
        ("alice", 402),
        ("bob", 200),
        ("bob", None),
    ]
    text = engine.cli("keys", "show", "k").stdout
    assert "402" in text and "private" not in text
    assert [row["result"] for row in as_json(engine, "show", "k", "--result")] == [
        {"headers": [["x", "y"]], "body": "private"},
        {"headers": [], "body_base64": "/w=="},
        {"sum": 3},
    ]
    assert as_json(engine, "show", "K", "--scope", "bob", status=1) == []


@pytest.mark.parametrize("engine", ["postgres", "index", "mysql"], indirect=True)
def test_show_sees_a_key_that_is_held_now(once, engine):
    with holding(once, operation="http"):
        assert [row["state"] for row in as_json(engine, "show", "k", "--scope", "s")] == ["in-flight"]


@sqlite_only
@pytest.mark.parametrize("pasted", ['"k"', " k ", "k\r\n", "\ufeffk"])
def test_a_key_is_found_as_people_paste_it(once, engine, pasted):
    complete(once, [("s", "o", "k")])
    assert [row["key"] for row in as_json(engine, "show", pasted, "--scope", "s\r")] == ["k"]


@sqlite_only
def test_users_text_cannot_steer_the_terminal_or_fake_a_column(once, engine):
    body = "\x1b]0;title\x07\x9b2J\u202e\n\x7f"
    complete(once, [("s", "o", "k")], Answer(200, [("x", body)], body.encode()))
    complete(once, [("s", "o", key) for key in ("-", "a  completed", "b ", '"c"', "{0}")])
    for options in ([], ["--json"]):
        printed = engine.cli("keys", "show", "k", "--result", *options).stdout
        assert all(line.isprintable() for line in printed.split("\n")) and "title" in printed
    assert json.loads(printed)[0]["result"]["body"] == body
    table = engine.cli("keys", "list").stdout
    assert all(cell in table for cell in ('"-"', '"a  completed"', '"b "', r'"\"c\""', " {0} "))


def test_erase_asks_first_and_says_what_it_left(once, engine):
    complete(once, [("s", "o", "k"), ("s", "p", "k"), ("s", "o", "stuck"), ("t", "o", "k")])
    put_in_state(engine, "stuck", "parked")
    assert engine.cli("keys", "erase", "--scope", "s", "--all", input="n\n").exit_code == 1
    for unclear in ([], ["k"], ["k", "--all"], ["--all", "--operation", "o"], [""]):
        assert engine.cli("keys", "erase", "--scope", "s", "--yes", *unclear).exit_code == 2
    assert list(once.list_keys(state="erased")) == []

    def erase(*arguments, status=0):
        return tuple(as_json(engine, "erase", "--yes", "--scope", *arguments, status=status).values())

    assert erase("s", "k", "--operation", "p") == (1, 0)
    assert erase("s", "stuck", status=1) == (0, 1)
    assert erase("s", "absent", status=1) == erase("typo", "--all", status=1) == (0, 0)
    assert erase("s", "--all", status=1) == (1, 1)
    assert [key.state for key in once.list_keys()] == ["erased", "parked", "erased", "completed"]


def test_purge_removes_only_what_has_expired_and_shows_progress(once, engine, monkeypatch):
    monkeypatch.setattr("onceward.cli.output._PROGRESS_AFTER_S", 0)
    stop_purging(once)
    for scope in "ab":
        complete(once, [(scope, number, "old") for number in range(600)])
    complete(once, [("s", "o", "live"), ("s", "o", "stuck")])
    put_in_state(engine, "old", "expired")
    put_in_state(engine, "stuck", "parked")
    result = engine.cli("keys", "purge", "--json")
    assert json.loads(result.stdout) == {"removed": 1200}
    assert "1,000 records removed" in result.stderr
    assert [key.key for key in once.list_keys()] == ["live", "stuck"]


COMMANDS = [["list"], ["show", "k"], ["purge"], ["erase", "--scope", "s", "--all", "--yes"]]


def test_a_database_without_the_tables_is_named_and_left_as_it_was(engine):
    engine.query("CREATE TABLE theirs (a integer)")
    before = engine.schema()
    for command in COMMANDS:
        result = engine.cli("keys", *command)
        assert (result.exit_code, result.stdout) == (2, "") and "table is missing" in result.stderr
    assert engine.schema() == before


def test_no_file_is_made_or_converted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("Not a database, though long enough to be taken for one. " * 9)
    theirs = Engine("sqlite:///theirs.db")
    assert theirs.cli("migrate", "--library").exit_code == 0
    for command in COMMANDS:
        for url in ("sqlite:///typo.db", "SQLite+aiosqlite:///typo.db", "typo.db", "sqlite:///notes.txt"):
            result = Engine(url).cli("keys", *command)
            assert result.exit_code == 2 and len(result.stderr.splitlines()) == 1
        assert theirs.cli("keys", *command).exit_code < 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "theirs.db"]
    assert theirs.query("PRAGMA journal_mode") == [("delete",)]


def test_a_url_may_name_the_applications_own_driver(once, engine):
    complete(once, [("s", "o", "k")])
    scheme = {"sqlite": "sqlite+aiosqlite", "postgresql": "Postgres+psycopg2", "mysql": "mariadb+mysqldb"}
    url = f" {engine.url.replace(engine.kind, scheme[engine.kind], 1)}\n"
    assert len(as_json(Engine(url), "list")) == 1


@pytest.mark.parametrize("engine", ["postgres", "mysql"], indirect=True)
def test_a_refused_login_does_not_print_the_password(engine):
    result = Engine(f"{engine.kind}://nobody:hunter2@{engine.url.partition('@')[2]}").cli("keys", "list")
    assert result.exit_code == 2 and "nobody" in result.output and "hunter2" not in result.output


@pytest.mark.parametrize("engine", ["postgres"], indirect=True)
def test_listing_needs_only_the_right_to_read(once, engine):
    complete(once, [("s", "o", "k")])
    role = engine.url.rpartition("/")[2]
    engine.query(f"CREATE ROLE {role} LOGIN PASSWORD 'p'; GRANT SELECT ON onceward_records TO {role}")
    reader = Engine(f"postgresql://{role}:p@{engine.url.partition('@')[2]}")
    assert len(as_json(reader, "list")) == len(as_json(reader, "show", "k", "--result")) == 1
    assert as_json(reader, "show", "absent", "--scope", "s", status=1) == []


@sqlite_only
def test_a_reader_that_leaves_early_causes_no_error(once, engine):
    for scope in "abc":
        complete(once, [(scope, "o", f"{number:0100}") for number in range(1000)])
    command = [sys.executable, "-m", "onceward", "keys", "list", "--db", engine.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"SCOPE")
        process.stdout.close()
        assert process.stderr.read() == b""
