"""Tenants and their API keys. Only a key's digest is stored."""

import secrets
import time
from hashlib import sha256
from typing import NamedTuple

from onceward import InvalidRequest
from onceward.ledger.database import Sql

_MAX_NAME_CHARACTERS = 64


class Tenant(NamedTuple):
    id: int
    name: str  # never changes, and is the scope of the tenant's idempotency keys and tokens


def digest_of(api_key: bytes) -> str:
    """A key is 256 random bits, so a slow hash would add nothing."""
    return sha256(api_key).hexdigest()


def is_live(expires_at_ms: int | None) -> bool:
    return expires_at_ms is None or expires_at_ms > time.time() * 1000


async def add(sql: Sql, name: str, *, only_if_first: bool = False) -> Tenant | None:
    """None if the name is in use."""
    if not 0 < len(name) <= _MAX_NAME_CHARACTERS or not name.isprintable() or name != name.strip():
        raise InvalidRequest(
            f"A tenant's name is 1 to {_MAX_NAME_CHARACTERS} printable characters, with no space around them."
        )
    if only_if_first and await sql.row("SELECT 1 FROM ledger_tenants LIMIT 1"):
        return None
    row = await sql.row(
        "INSERT INTO ledger_tenants (name) VALUES ($1) ON CONFLICT (name) DO NOTHING RETURNING id", name
    )
    return None if row is None else Tenant(row[0], name)


async def lock(sql: Sql, name: str) -> Tenant:
    row = await sql.row(f"SELECT id FROM ledger_tenants WHERE name = $1 {sql.for_update}", name)
    if row is None:
        raise InvalidRequest(f"There is no tenant {name!r}. `onceward tenants list` shows them.")
    return Tenant(row[0], name)


async def issue_key(sql: Sql, tenant: Tenant) -> str:
    api_key = f"ow_{secrets.token_hex(32)}"
    await sql.rows(
        "INSERT INTO ledger_api_keys VALUES ($1, $2, NULL)", digest_of(api_key.encode()), tenant.id
    )
    return api_key


async def revoke_keys(sql: Sql, tenant: Tenant, *, grace_s: float = 0) -> None:
    if not grace_s:
        await sql.rows("DELETE FROM ledger_api_keys WHERE tenant_id = $1", tenant.id)
        return
    await sql.rows(
        "UPDATE ledger_api_keys SET expires_at_ms = $2 "
        "WHERE tenant_id = $1 AND (expires_at_ms IS NULL OR expires_at_ms > $2)",
        tenant.id,
        round((time.time() + grace_s) * 1000),
    )


async def count_live_keys(sql: Sql) -> dict[str, int]:
    """By tenant's name."""
    rows = await sql.rows(
        "SELECT t.name, count(k.digest) FROM ledger_tenants t LEFT JOIN ledger_api_keys k "
        "ON k.tenant_id = t.id AND (k.expires_at_ms IS NULL OR k.expires_at_ms > $1) "
        "GROUP BY t.name ORDER BY t.name",
        round(time.time() * 1000),
    )
    return dict(map(tuple, rows))


async def owners(sql: Sql, digests: list[str]) -> dict[str, Tenant]:
    """The tenant of each digest whose key is live."""
    rows = await sql.rows(
        "SELECT k.digest, k.expires_at_ms, t.id, t.name FROM ledger_api_keys k "
        f"JOIN ledger_tenants t ON t.id = k.tenant_id WHERE k.digest {sql.among_first_parameter}",
        sql.array(digests),
    )
    return {digest: Tenant(id, name) for digest, expires_at_ms, id, name in rows if is_live(expires_at_ms)}
