"""Reads transfers, newest first."""

from typing import Any

from onceward.ledger.database import Rows, Sql
from onceward.ledger.models import Page, Transfer, TransferQuery
from onceward.ledger.pages import last_id, page_of
from onceward.ledger.postings import TRANSFER_PREFIX
from onceward.ledger.tenants import Tenant
from onceward.ledger.transfers import moment

_KIND = "transfers"
_AFTER_EVERY_ID = TRANSFER_PREFIX + "~"
_SELECT = (
    "SELECT id, from_id, to_id, amount, created_at_ms, currency, reference "
    "FROM ledger_transfers WHERE tenant_id = $1"
)


def _transfer(row: Any) -> Transfer:
    id, from_id, to_id, amount, created_at_ms, currency, reference = row
    return Transfer(id, "completed", from_id, to_id, amount, moment(created_at_ms), currency, reference)


async def find(sql: Sql, tenant: Tenant, transfer_id: str) -> Transfer | None:
    row = await sql.row(f"{_SELECT} AND id = $2", tenant.id, transfer_id)
    return None if row is None else _transfer(row)


async def page(sql: Sql, tenant: Tenant, query: TransferQuery) -> Page[Transfer]:
    rows = await _rows(sql, tenant, query, last_id(_KIND, query.cursor) or _AFTER_EVERY_ID)
    return page_of(_KIND, [_transfer(row) for row in rows], query.limit)


async def _rows(sql: Sql, tenant: Tenant, query: TransferQuery, before: str) -> Rows:
    if query.reference:
        rows = await sql.rows(
            f"{_SELECT} AND id = "
            "(SELECT transfer_id FROM ledger_references WHERE tenant_id = $1 AND reference = $2)",
            tenant.id,
            query.reference,
        )
        return [row for row in rows if row[0] < before and query.account in (None, row[1], row[2])]
    if query.account:
        ids = (
            "SELECT posting_id FROM ledger_entries WHERE tenant_id = $1 AND account_id = $4 "
            f"AND posting_id > '{TRANSFER_PREFIX}' AND posting_id < $2 ORDER BY posting_id DESC LIMIT $3"
        )
        return await sql.rows(
            f"{_SELECT} AND id {sql.among_rows.format(ids)} ORDER BY id DESC",
            *(tenant.id, before, query.limit + 1, query.account),
        )
    return await sql.page(
        f"{_SELECT} AND id < $2 ORDER BY id DESC LIMIT $3", tenant.id, before, query.limit + 1
    )
