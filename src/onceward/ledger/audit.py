"""Checks the books, in one snapshot and bounded memory. Sums are Python's, so none can overflow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from onceward import AsyncOnceward
from onceward.ledger.database import Sql
from onceward.ledger.postings import EQUITY, OPENING_PREFIX

MAX_LISTED_FAULTS = 100

_ENTRIES = """
SELECT e.tenant_id, e.account_id, e.posting_id, e.amount,
    (SELECT CASE e.account_id WHEN t.from_id THEN -t.amount WHEN t.to_id THEN t.amount END
     FROM ledger_transfers t WHERE t.tenant_id = e.tenant_id AND t.id = e.posting_id),
    (SELECT a.balance FROM ledger_accounts a WHERE a.tenant_id = e.tenant_id AND a.id = e.account_id)
FROM ledger_entries e ORDER BY e.tenant_id, e.account_id
"""
_BALANCES_WITHOUT_ENTRIES = """
SELECT tenant_id, id, balance FROM ledger_accounts a WHERE balance <> 0 AND NOT EXISTS (
    SELECT 1 FROM ledger_entries e WHERE e.tenant_id = a.tenant_id AND e.account_id = a.id)
"""
_DELETED_WITH_MONEY = "SELECT tenant_id, id, balance FROM ledger_accounts WHERE deleted AND balance <> 0"


@dataclass
class Report:
    tenants: int = 0
    transfers: int = 0
    entries: int = 0
    debits: int = 0
    credits: int = 0
    fault_count: int = 0
    faults: list[str] = field(default_factory=list)  # the first few


async def audit(once: AsyncOnceward, progress: Callable[[int], object]) -> Report:
    """`progress` gets the number of entries checked so far."""
    return await once.atomic(lambda connection: _Audit(Sql.on(connection)).run(progress), read_only=True)


class _Audit:
    def __init__(self, sql: Sql) -> None:
        self._sql, self._report = sql, Report()
        self._names: dict[int, str] = {}
        self._account: tuple[int, str] | None = None  # whose entries are being summed
        self._balance: int | None = None
        self._account_sum = self._tenant_sum = self._matched_entries = 0

    async def run(self, progress: Callable[[int], object]) -> Report:
        sql, report = self._sql, self._report
        self._names = dict(map(tuple, await sql.rows("SELECT id, name FROM ledger_tenants")))
        report.tenants = len(self._names)
        async for rows in sql.chunks(_ENTRIES):
            for row in rows:
                self._add(*row)
            report.entries += len(rows)
            progress(report.entries)
        self._close_account(next_tenant_id=None)
        for query, fault in (
            (_BALANCES_WITHOUT_ENTRIES, "has no entries"),
            (_DELETED_WITH_MONEY, "is deleted"),
        ):
            async for rows in sql.chunks(query):
                for tenant_id, account_id, balance in rows:
                    self._fault(tenant_id, f"account {account_id!r} holds {balance}, but {fault}")
        (report.transfers,) = await sql.row("SELECT count(*) FROM ledger_transfers")
        if missing := 2 * report.transfers - self._matched_entries:
            self._fault(None, f"{missing} of the entries that the transfers call for are missing or wrong")
        return report

    def _add(
        self, tenant_id: int, account_id: str, posting_id: str, amount: int, expected: Any, balance: Any
    ) -> None:
        if (tenant_id, account_id) != self._account:
            self._close_account(tenant_id)
            self._account, self._balance = (tenant_id, account_id), balance
        self._account_sum += amount
        if amount < 0:
            self._report.debits -= amount
        else:
            self._report.credits += amount
        if amount == expected:
            self._matched_entries += 1
        elif not posting_id.startswith(OPENING_PREFIX):
            self._fault(
                tenant_id, f"an entry of {amount} in account {account_id!r} does not match {posting_id}"
            )

    def _close_account(self, next_tenant_id: int | None) -> None:
        if self._account is None:
            return
        (tenant_id, account_id), total = self._account, self._account_sum
        if account_id != EQUITY and total != self._balance:
            state = "is missing" if self._balance is None else f"holds {self._balance}"
            self._fault(tenant_id, f"account {account_id!r} {state}, but its entries sum to {total}")
        self._account_sum = 0
        self._tenant_sum += total
        if next_tenant_id != tenant_id and self._tenant_sum:
            self._fault(tenant_id, f"credits less debits come to {self._tenant_sum}, not 0")
            self._tenant_sum = 0

    def _fault(self, tenant_id: int | None, text: str) -> None:
        self._report.fault_count += 1
        if len(self._report.faults) < MAX_LISTED_FAULTS:
            whose = "" if tenant_id is None else f"tenant {self._names.get(tenant_id, tenant_id)}: "
            self._report.faults.append(whose + text)
