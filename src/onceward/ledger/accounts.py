"""Opens, reads, renames and deletes accounts."""

from onceward.ledger.database import Sql
from onceward.ledger.models import Account, NewAccount, Page, PageQuery
from onceward.ledger.pages import last_id, page_of
from onceward.ledger.postings import EQUITY, OPENING_PREFIX, new_ids
from onceward.ledger.tenants import Tenant

_KIND = "accounts"
_COLUMNS = "id, name, currency, balance, version"
_SELECT = f"SELECT {_COLUMNS} FROM ledger_accounts WHERE tenant_id = $1 AND NOT deleted"


async def create(sql: Sql, tenant: Tenant, new: NewAccount) -> Account | None:
    """None if the id is in use."""
    row = await sql.row(
        f"INSERT INTO ledger_accounts (tenant_id, {_COLUMNS}) VALUES ($1, $2, $3, $4, $5, 1) "
        "ON CONFLICT (tenant_id, id) DO UPDATE SET name = excluded.name, currency = excluded.currency, "
        "balance = excluded.balance, version = ledger_accounts.version + 1, deleted = FALSE "
        f"WHERE ledger_accounts.deleted RETURNING {_COLUMNS}",
        *(tenant.id, new.id, new.name, new.currency and new.currency.upper(), new.balance),
    )
    if row is None:
        return None
    if new.balance:
        await sql.rows(
            "INSERT INTO ledger_entries VALUES ($1, $3, $2, $4), ($1, $5, $2, $6)",
            *(tenant.id, next(new_ids(OPENING_PREFIX)), EQUITY, -new.balance, new.id, new.balance),
        )
    return Account(*row)


async def find(sql: Sql, tenant: Tenant, account_id: str, *, lock: bool = False) -> Account | None:
    row = await sql.row(f"{_SELECT} AND id = $2 {sql.for_update if lock else ''}", tenant.id, account_id)
    return None if row is None else Account(*row)


async def page(sql: Sql, tenant: Tenant, query: PageQuery) -> Page[Account]:
    after = last_id(_KIND, query.cursor) or ""
    rows = await sql.page(f"{_SELECT} AND id > $2 ORDER BY id LIMIT $3", tenant.id, after, query.limit + 1)
    return page_of(_KIND, [Account(*row) for row in rows], query.limit)


async def rename(sql: Sql, tenant: Tenant, account_id: str, name: str | None) -> Account:
    row = await sql.row(
        "UPDATE ledger_accounts SET name = $3, version = version + 1 "
        f"WHERE tenant_id = $1 AND id = $2 RETURNING {_COLUMNS}",
        *(tenant.id, account_id, name),
    )
    return Account(*row)


async def delete(sql: Sql, tenant: Tenant, account_id: str) -> None:
    await sql.rows(
        "UPDATE ledger_accounts SET deleted = TRUE, version = version + 1 WHERE tenant_id = $1 AND id = $2",
        *(tenant.id, account_id),
    )
