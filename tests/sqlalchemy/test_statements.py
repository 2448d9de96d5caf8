import random

import pytest

from onceward.db.drivers.sqlalchemy.statements import Kind, depends_on, kind_of, tables_written

KINDS = {
    Kind.READ: [
        "SELECT count(*) FROM notes WHERE name IN (%s) AND updated_at > now()",
        "\ufeff\r\n  (select 1) UNION (select 2);",
        "/* update */ -- delete\nSELECT 'insert; commit', $x$ ; commit $x$",
        'SELECT "update", `delete` FROM notes',
    ],
    Kind.SETTING: ["SET LOCAL app.tenant = 'a'", "SELECT set_config('app.tenant', $1, true)"],
    Kind.LOCK: [
        "SELECT * FROM notes FOR NO KEY UPDATE OF notes",
        "select pg_advisory_xact_lock(1)",
        "LOCK notes",
    ],
    Kind.CALL: ["SELECT charge(1)", 'SELECT * FROM bank."Charge" (1)'],
    Kind.WRITE: [
        "WITH gone AS (DELETE FROM notes RETURNING *) SELECT * FROM gone",
        "SELECT * INTO copy FROM notes",
        "SELECT 1; TRUNCATE notes",
        "EXPLAIN ANALYZE UPDATE notes SET name = 'a'",
        "CALL charge()",
        "DO $$ BEGIN PERFORM 1; END $$",
        "SAVEPOINT a; DELETE FROM notes",
        "",
    ],
    Kind.BEGIN: ["BEGIN", "begin immediate;", "START TRANSACTION"],
    Kind.ROLLBACK_TO: ["ROLLBACK TO SAVEPOINT a", "rollback  work to a"],
    Kind.END: [
        "Commit",
        "ROLLBACK AND CHAIN",
        "END",
        "DELETE FROM notes;\r\nCOMMIT",
        "SELECT 1; END",
        "XA START 'a'",
    ],
}


@pytest.mark.parametrize(("kind", "sql"), [(kind, sql) for kind, each in KINDS.items() for sql in each])
def test_kinds(kind, sql):
    assert kind_of(sql) is kind


def test_which_writes_depend_on_a_table():
    tables = tables_written('INSERT INTO app."notes" (name) VALUES (?)')
    assert (
        tables
        == tables_written("UPDATE notes SET a = 1")
        == tables_written("DELETE FROM `notes`")
        == {"notes"}
    )
    assert not depends_on("INSERT INTO notes VALUES (1)", tables)
    assert depends_on("INSERT INTO notes VALUES (1) ON CONFLICT DO NOTHING", tables)
    assert depends_on("INSERT INTO totals SELECT count(*) FROM notes", tables)
    assert not depends_on("UPDATE totals SET amount = 1", tables)


def test_any_text_gets_a_kind_and_a_leading_write_is_never_a_read():
    chance = random.Random(1)
    pieces = [*"'\"`$;()\n\0é ", "--", "/*", "*/", "$a$", "select", "commit", "for update", "savepoint"]
    for _ in range(3000):
        noise = "".join(chance.choices(pieces, k=chance.randrange(12)))
        assert kind_of(noise) in Kind
        assert kind_of(f"UPDATE notes {noise}") in (Kind.WRITE, Kind.END)
    for piece in pieces:
        assert kind_of("select " + piece * 100_000) in Kind  # would outlast the test if it were quadratic
