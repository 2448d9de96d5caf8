import sys

import pytest

from onceward import Migrations, SetupError
from onceward.core.runner import run_sync
from onceward.db.migrate import LIBRARY
from onceward.db.upkeep import require_tables
from tests.databases.engines import Engine
from tests.databases.migrators import RACERS
from tests.support.processes import Process

SHOP = {
    "0001_stock.sql": "CREATE TABLE IF NOT EXISTS stock (amount integer);\n",
    "0002_first_stock.sql": "INSERT INTO stock VALUES (1);\n\nUPDATE stock SET amount = amount + 1;\n",
}


def write(folder, files):
    for dialect in ("sqlite", "postgres", "mysql"):
        (folder / dialect).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / dialect / name).write_bytes(text.encode())
    return Migrations("shop", folder)


@pytest.fixture
def shop(tmp_path):
    return write(tmp_path / "shop", SHOP)


def run_migrators(spawn, trial, engine, shop):
    command = [
        sys.executable,
        "-m",
        "tests.databases.migrators",
        trial,
        engine.url,
        engine.claim,
        shop.folder,
    ]
    assert spawn(Process(command, ready=lambda: True)).wait(timeout_seconds=240) == 0


def contents(engine):
    return (
        engine.schema(),
        sorted(engine.query("SELECT * FROM onceward_migrations")),
        engine.query("SELECT count(*) FROM onceward_secrets"),
    )


def migrated(engine, *more):
    with engine.once() as once:
        once.migrate(*more)
    return contents(engine)


def run(once, value):
    return once.run(lambda connection: value, scope="s", operation="o", key="k").value


def test_many_processes_migrate_at_once(engine, twin, shop, spawn):
    run_migrators(spawn, "race", engine, shop)
    assert contents(engine) == migrated(twin, shop)
    assert engine.query("SELECT amount FROM stock") == [(2,)]
    assert engine.query("SELECT count(*) FROM onceward_records") == [(RACERS,)]


def test_a_crash_after_any_statement_is_finished_by_the_next_process(engine, twin, shop, spawn):
    run_migrators(spawn, "crash", engine, shop)
    assert migrated(engine, shop) == migrated(twin, shop)
    assert engine.query("SELECT amount FROM stock") == [(2,)]


def test_the_printed_sql_makes_what_migrate_does(engine, twin):
    printed = engine.cli("migrate", "--library", "--sql", "--claim", engine.claim)
    assert engine.schema() == []
    engine.run_script(printed.stdout)
    scripted = contents(engine)
    assert twin.cli("migrate", "--library", "--claim", twin.claim).exit_code == 0
    assert scripted == contents(twin) == migrated(engine)
    assert scripted[2] == [(1,)]
    with engine.once() as once:
        assert (run(once, 1), run(once, 2)) == (1, 1)


def test_a_database_from_a_later_release_is_used_and_left_alone(engine):
    migrated(engine)
    engine.query("ALTER TABLE onceward_records ADD COLUMN added_later integer")
    engine.query("INSERT INTO onceward_migrations VALUES ('onceward', 9999)")
    before = contents(engine)
    assert migrated(engine) == before
    with engine.once() as once:
        run_sync(require_tables(once._store))
        assert (run(once, 1), run(once, 2)) == (1, 1)
        assert [key.key for key in once.list_keys()] == ["k"]


def test_an_upgrade_keeps_the_records(engine, twin):
    with engine.once() as once:
        dialect = once._store.dialect
        first = [dialect.queries("migrations")["create"], *dict(LIBRARY.versions(dialect))[1]]
        engine.run_script("".join(f"{statement};\n" for statement in first))
        run(once, "before")
        with pytest.raises(SetupError, match="out of date"):
            run_sync(require_tables(once._store))
        once.migrate()
        assert run(once, "after") == "before"
    assert contents(engine) == migrated(twin)


def test_a_failed_migration_can_be_mended_and_run_by_another_process(engine, shop):
    write(shop.folder, {"0002_first_stock.sql": "INSERT INTO stock VALUES (7);\n\nNOT SQL;\n"})
    with engine.once() as failed:
        with pytest.raises(Exception, match="syntax"):
            failed.migrate(shop)
        migrated(engine, write(shop.folder, SHOP))
    assert engine.query("SELECT amount FROM stock") == [(2,)]


def test_files_saved_on_windows_are_read_alike(engine, tmp_path):
    files = {name: "\ufeff" + text.replace("\n", " \r\n") for name, text in SHOP.items()}
    migrated(engine, write(tmp_path / "shop", files))
    assert engine.query("SELECT amount FROM stock") == [(2,)]


@pytest.mark.parametrize(("name", "why"), [("3-typo.sql", "needs a name"), ("2_again.sql", "same number")])
def test_a_file_is_never_passed_over(sqlite_url, shop, name, why):
    write(shop.folder, {name: "DELETE FROM stock;\n"})
    with pytest.raises(SetupError, match=why):
        migrated(Engine(sqlite_url), shop)
    assert Engine(sqlite_url).schema() == []
