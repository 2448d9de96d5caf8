import pytest
from click.testing import CliRunner

from onceward.cli import main
from tests.ledger.served import command, sql

CORRUPTIONS = {
    "balance": (
        ["UPDATE ledger_accounts SET balance = 401 WHERE id = 'A'"],
        "holds 401, but its entries sum to 400",
    ),
    "lost-debit": (["DELETE FROM ledger_entries WHERE amount = -100"], "credits less debits come to 100"),
    "lost-transfer": (["DELETE FROM ledger_transfers"], "does not match tr_"),
    "amount": (["UPDATE ledger_transfers SET amount = 99"], "does not match tr_"),
    "lost-account": (["DELETE FROM ledger_accounts WHERE id = 'B'"], "'B' is missing"),
    "no-entries": (["UPDATE ledger_accounts SET balance = 5 WHERE id = 'C'"], "holds 5, but has no entries"),
    "deleted": (["UPDATE ledger_accounts SET deleted = TRUE WHERE id = 'B'"], "holds 300, but is deleted"),
    "equity": (["UPDATE ledger_entries SET amount = -1 WHERE amount = -500"], "come to 499"),
    "unposted": (
        [
            "DELETE FROM ledger_entries WHERE amount IN (100, -100)",
            "UPDATE ledger_accounts SET balance = CASE id WHEN 'A' THEN 500 WHEN 'B' THEN 200 ELSE 0 END",
        ],
        "2 of the entries",
    ),
}
TABLES = ["ledger_accounts", "ledger_entries", "ledger_transfers"]


def test_audit_finds_each_kind_of_corruption(db, serve, tenant):
    def run():
        return CliRunner().invoke(main, ["audit", "--db", db])

    client = tenant(db, "")
    client.base_url = serve("--db", db).url
    for account, balance in {"A": 500, "B": 200, "C": 0}.items():
        client.open(account, balance)
    client.transfer()
    for table in TABLES:
        sql(db, f"CREATE TABLE sound_{table} AS SELECT * FROM {table}")

    for name, (statements, finding) in CORRUPTIONS.items():
        sound = run()
        assert sound.exit_code == 0
        assert sound.output == "Audit passed: tenants 1, transfers 1, entries 6, debits 800, credits 800.\n"
        for statement in statements:
            sql(db, statement)
        result = run()
        assert (result.exit_code, finding in result.output) == (1, True), (name, result.output)
        for table in TABLES:
            sql(db, f"DELETE FROM {table}")
            sql(db, f"INSERT INTO {table} SELECT * FROM sound_{table}")


@pytest.mark.parametrize(("exists", "cause"), [(False, "There is no database"), (True, "onceward migrate")])
def test_books_that_cannot_be_read_do_not_pass(tmp_path, exists, cause):
    if exists:
        (tmp_path / "onceward.db").touch()
    done = command("audit", cwd=tmp_path)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert (tmp_path / "onceward.db").exists() == exists
