"""The SQL of a batch of transfers: on PostgreSQL, one statement to lock and read, and one to write."""

import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count

from onceward.ledger.database import Postgres, Rows, Sql, Sqlite
from onceward.ledger.models import Transfer
from onceward.ledger.tenants import is_live

EQUITY = ""  # no client's account can have this id
TRANSFER_PREFIX, OPENING_PREFIX = "tr_", "op_"

Owned = tuple[int, str]  # a tenant's id, and an account id or a reference of that tenant's


def new_ids(prefix: str) -> Iterator[str]:
    """Ids sort by time, then in the order given, so lists need no other order and indexes grow at one end."""
    suffix = secrets.token_hex(6)
    return (f"{prefix}{time_ns:016x}{suffix}" for time_ns in count(time.time_ns()))


@dataclass(slots=True)
class Holding:
    currency: str | None
    balance: int
    version: int


@dataclass(slots=True)
class Books:
    """The part of the ledger that a batch has locked, as its transfers so far have left it."""

    accounts: dict[Owned, Holding] = field(default_factory=dict)
    references: dict[Owned, str] = field(default_factory=dict)
    live_digests: set[str] = field(default_factory=set)
    changed: dict[Owned, Holding] = field(default_factory=dict)
    posted: list[tuple[int, Transfer]] = field(default_factory=list)
    ids: Iterator[str] = field(default_factory=lambda: new_ids(TRANSFER_PREFIX))


_SQLITE_READ = """
SELECT 'account', w.key, a.currency, a.balance, a.version FROM json_each($1) w CROSS JOIN ledger_accounts a
ON a.tenant_id = json_extract(w.value, '$[0]') AND a.id = json_extract(w.value, '$[1]') AND NOT a.deleted
UNION ALL
SELECT 'reference', w.key, r.transfer_id, NULL, NULL FROM json_each($2) w CROSS JOIN ledger_references r
ON r.tenant_id = json_extract(w.value, '$[0]') AND r.reference = json_extract(w.value, '$[1]')
UNION ALL
SELECT 'api-key', NULL, digest, expires_at_ms, NULL FROM ledger_api_keys
WHERE digest IN (SELECT value FROM json_each($3))
"""

# The accounts exist, and are locked. An upsert finds them through the primary key whatever the planner
# believes of the table's size. References go in sorted, so that two batches cannot deadlock on them.
_POSTGRES_WRITE = """
WITH new AS (
    SELECT * FROM unnest($1::int[], $2::text[], $3::text[], $4::text[], $5::bigint[], $6::text[], $7::text[])
    AS new (tenant_id, id, from_id, to_id, amount, currency, reference)
), transfers AS (
    INSERT INTO ledger_transfers SELECT *, $8::bigint FROM new
), entries AS (
    INSERT INTO ledger_entries
    SELECT tenant_id, from_id, id, -amount FROM new UNION ALL SELECT tenant_id, to_id, id, amount FROM new
), refs AS (
    INSERT INTO ledger_references
    SELECT tenant_id, reference, id FROM new WHERE reference IS NOT NULL
    ORDER BY tenant_id, reference COLLATE "C"
)
INSERT INTO ledger_accounts (tenant_id, id, balance, version)
SELECT * FROM unnest($9::int[], $10::text[], $11::bigint[], $12::bigint[])
ON CONFLICT (tenant_id, id) DO UPDATE SET balance = excluded.balance, version = excluded.version
"""


async def lock(sql: Sql, accounts: Iterable[Owned], references: Iterable[Owned], digests: list[str]) -> Books:
    accounts, references = sorted(accounts), list(references)
    if isinstance(sql, Sqlite):
        rows = await sql.rows(_SQLITE_READ, sql.array(accounts), sql.array(references), sql.array(digests))
    else:
        rows = await sql.rows(
            "SELECT * FROM ledger_lock_v1($1, $2, $3, $4, $5)", *_pair(accounts), *_pair(references), digests
        )
    books = Books()
    for kind, position, label, number, version in rows:
        if kind == "account":
            books.accounts[accounts[position]] = Holding(label, number, version)
        elif kind == "reference":
            books.references[references[position]] = label
        elif is_live(number):
            books.live_digests.add(label)
    return books


def _pair(owned: list[Owned]) -> Rows:
    return list(zip(*owned, strict=True)) or [(), ()]


async def write(sql: Sql, books: Books, created_at_ms: int) -> None:
    transfers = [
        (tenant_id, each.id, each.from_id, each.to_id, each.amount, each.currency, each.reference)
        for tenant_id, each in books.posted
    ]
    accounts = [(*owned, held.balance, held.version) for owned, held in books.changed.items()]
    if isinstance(sql, Postgres):
        await sql.rows(
            _POSTGRES_WRITE, *zip(*transfers, strict=True), created_at_ms, *zip(*accounts, strict=True)
        )
        return
    many = sql.connection.executemany
    await many(
        "INSERT INTO ledger_transfers VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        [(*each, created_at_ms) for each in transfers],
    )
    await many(
        "INSERT INTO ledger_entries VALUES (?1, ?3, ?2, -?5), (?1, ?4, ?2, ?5)",
        [each[:5] for each in transfers],
    )
    if references := [(tenant, each.reference, each.id) for tenant, each in books.posted if each.reference]:
        await many("INSERT INTO ledger_references VALUES (?, ?, ?)", references)
    await many(
        "UPDATE ledger_accounts SET balance = ?3, version = ?4 WHERE tenant_id = ?1 AND id = ?2", accounts
    )


def lost_race_for_reference(error: Exception) -> bool:
    """Another process committed the reference after this batch had read it as free."""
    return getattr(error, "constraint_name", None) == "ledger_references_pkey"
