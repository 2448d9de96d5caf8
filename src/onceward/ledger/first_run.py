"""Prepares a database for serving."""

from typing import Any

from onceward import AsyncOnceward
from onceward.ledger import accounts, tenants
from onceward.ledger.database import MIGRATIONS, Sql
from onceward.ledger.models import NewAccount

FIRST_TENANT = "quickstart"
OPENING_BALANCES = {"A": 500, "B": 200}


async def prepare(once: AsyncOnceward) -> str | None:
    """Migrate. Of all the processes that find the database empty, one gets the first tenant's API key."""
    await once.migrate(MIGRATIONS)
    return await once.atomic(_add_first_tenant)


async def _add_first_tenant(connection: Any) -> str | None:
    sql = Sql.on(connection)
    tenant = await tenants.add(sql, FIRST_TENANT, only_if_first=True)
    if tenant is None:
        return None
    for account_id, balance in OPENING_BALANCES.items():
        await accounts.create(sql, tenant, NewAccount(account_id, balance))
    return await tenants.issue_key(sql, tenant)
