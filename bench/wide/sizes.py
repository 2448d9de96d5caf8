"""The service's reads and the operators' jobs, on books of one size and of ten times that."""

import asyncio
import contextlib
from functools import partial

import httpx

from bench.harness import Stage
from bench.tables import Table
from bench.wide.timing import cost, database, new_key
from onceward import Onceward
from onceward.core.runner import run_sync
from tests.ledger.served import Tenant, audit, sql
from tests.support.processes import onceward_serve

TRANSFERS = (10_000, 100_000)
ACCOUNTS_PER_TRANSFER = 0.1


async def larger_tables(stage: Stage) -> None:
    for kind in ("sqlite", "postgres"):
        costs = []
        for transfers in TRANSFERS:
            with database(stage, kind) as url:
                # Commands start an event loop of their own.
                costs.append(await asyncio.to_thread(run_sync, _measure(url, transfers)))
        small, large = costs
        table = Table(f"{kind}: ms", *(f"{count:,} transfers" for count in TRANSFERS), "growth", "the job's")
        for name, (time_us, needed) in small.items():
            table.add(name, time_us / 1000, large[name][0] / 1000, large[name][0] / time_us, needed)
        table.show()


async def _measure(url: str, transfers: int) -> dict[str, tuple[float, int]]:
    """By name, the time, and how much more there is to do in tables ten times the size."""
    with (
        onceward_serve("--db", url) as server,
        contextlib.closing(Tenant(url, server.url, A=10**12, B=0)) as tenant,
        Onceward(url) as once,
    ):
        fill_books(url, transfers)

        def get(path: str, **parameters: object) -> httpx.Response:
            return tenant.get(path, params=parameters).raise_for_status()

        tenant.transfer(key="known", reference="known").raise_for_status()
        requests = {
            "transfer": lambda: tenant.transfer(reference=str(new_key())).raise_for_status(),
            "token, then transfer": lambda: tenant.transfer(
                key=None, token=tenant.token()
            ).raise_for_status(),
            "page of transfers": partial(get, "/transfers", limit=100),
            "page of one account's": partial(get, "/transfers", limit=10, account="payer-1"),
            "transfer by reference": partial(get, "/transfers", reference="known"),
            "page of accounts": partial(get, "/accounts", limit=100),
            "look up a key": partial(get, "/idempotency-keys/known"),
            "gauges": once.gauges,
            "list a small scope's keys": lambda: list(once.list_keys(scope="other-7", key="7")),
        }
        costs = {name: ((await cost(call, warm_up=3)).us, 1) for name, call in requests.items()}
        server.kill()
        jobs = {
            "audit": partial(audit, url),
            "list every key": lambda: sum(1 for _ in once.list_keys()),
            "erase a scope": partial(once.erase_scope, "bench"),
        }
        costs |= {name: ((await cost(call, 0, warm_up=0)).us, 10) for name, call in jobs.items()}
        sql(url, "UPDATE onceward_records SET expires_at_ms = completed_at_ms")
        return costs | {"purge": ((await cost(once.purge, 0, warm_up=0)).us, 10)}


def fill_books(url: str, transfers: int) -> None:
    """Pairs of accounts pay each other the same amount, so the books are right with no balance."""
    accounts = round(transfers * ACCOUNTS_PER_TRANSFER)
    ((tenant,),) = sql(url, "SELECT max(id) FROM ledger_tenants")
    numbers = f"WITH RECURSIVE s (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM s WHERE n < {transfers - 1})"
    payer, payee = (f"'payer-' || ((n / 2 + {side}) % {accounts})" for side in ("n % 2", "1 - n % 2"))
    for statement in [
        f"{numbers} INSERT INTO ledger_accounts (tenant_id, id, balance, version) "
        f"SELECT {tenant}, 'payer-' || n, 0, 1 FROM s WHERE n < {accounts}",
        f"{numbers} INSERT INTO ledger_transfers (tenant_id, id, from_id, to_id, amount, created_at_ms) "
        f"SELECT {tenant}, 'tr_0' || (1000000 + n), {payer}, {payee}, 5, 0 FROM s",
        "INSERT INTO ledger_entries SELECT tenant_id, from_id, id, -amount FROM ledger_transfers "
        "UNION ALL SELECT tenant_id, to_id, id, amount FROM ledger_transfers",
        f"{numbers} INSERT INTO onceward_records "
        "(scope, operation, idempotency_key, state, fingerprint, result, completed_at_ms, expires_at_ms) "
        "SELECT CASE WHEN n % 2 = 0 THEN 'bench' ELSE 'other-' || n END, 'http', '' || n, 'completed', "
        "'fingerprint', 'Vnull', n, 4000000000000 + n FROM s",
    ]:
        sql(url, statement)
