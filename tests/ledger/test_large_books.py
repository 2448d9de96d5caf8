import pytest

from bench.wide.sizes import fill_books
from onceward.ledger import accounts, history
from onceward.ledger.database import MIGRATIONS, Sql, connect
from onceward.ledger.models import PageQuery, TransferQuery
from onceward.ledger.tenants import Tenant
from tests.support.postgres import query

ROWS_READ = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"


@pytest.mark.parametrize(
    ("page", "wanted"),
    [
        (accounts.page, PageQuery(limit=10)),
        (history.page, TransferQuery(limit=10)),
        (history.page, TransferQuery(limit=10, account="payer-1")),
    ],
)
async def test_a_page_reads_only_its_own_rows_although_the_tables_outgrew_their_statistics(
    postgres_url, page, wanted
):
    async def rows_read(conn):
        before = await conn.fetchval(ROWS_READ)
        assert len((await page(Sql.on(conn), Tenant(1, "alice"), wanted)).items) == 10
        return await conn.fetchval(ROWS_READ) - before

    async with connect(postgres_url) as once:
        await once.migrate(MIGRATIONS)
        query(postgres_url, "INSERT INTO ledger_tenants (name) VALUES ('alice')")
        fill_books(postgres_url, 10_000)
        assert await once.atomic(rows_read, read_only=True) < 50
