"""The rules of a transfer, applied to a batch of them one after another."""

import time
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from onceward import Answer, Item, OncewardError, PreconditionFailed, Preconditions
from onceward.ledger import postings
from onceward.ledger.answers import json_answer, with_headers
from onceward.ledger.database import Sql
from onceward.ledger.models import MAX_MONEY, AccountPair, NewTransfer, Transfer
from onceward.ledger.postings import Books, Holding, Owned
from onceward.ledger.problems import (
    BalanceOverflow,
    CurrencyMismatch,
    InsufficientFunds,
    ReferenceUsed,
    Unauthorized,
    UnknownAccount,
)
from onceward.ledger.tenants import Tenant
from onceward.web import problem_answer

_PURPOSE = "transfer"
_EPOCH = datetime.fromtimestamp(0, UTC)


class Order(NamedTuple):
    """A request for a transfer: the `context` of its item in a batch."""

    tenant: Tenant
    api_key_digest: str
    transfer: NewTransfer
    token: str | None
    preconditions: Preconditions | None


def moment(epoch_ms: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=epoch_ms)


def token_for(signer: Preconditions, tenant: Tenant, pair: AccountPair, source: int, target: int) -> str:
    return signer.token(_versions(pair, source, target), scope=tenant.name, purpose=_PURPOSE)


def _versions(pair: AccountPair, source: int, target: int) -> dict[str, int]:
    return {f"from:{pair.from_id}": source, f"to:{pair.to_id}": target}


async def post_batch(connection: Any, items: list[Item]) -> list[Answer | OncewardError]:
    """An `Answer` uses up its item's key, and an error leaves the key free."""
    orders: list[Order] = [item.context for item in items]
    accounts: set[Owned] = set()
    references: set[Owned] = set()
    for order in orders:
        tenant_id, transfer = order.tenant.id, order.transfer
        accounts.add((tenant_id, transfer.from_id))
        accounts.add((tenant_id, transfer.to_id))
        if transfer.reference:
            references.add((tenant_id, transfer.reference))
    sql = Sql.on(connection)
    books = await postings.lock(sql, accounts, references, list({order.api_key_digest for order in orders}))
    now_ms = time.time_ns() // 1_000_000
    now = moment(now_ms)
    results = [_decide(books, order, now) for order in orders]
    if books.posted:
        await postings.write(sql, books, now_ms)
    return results


def _decide(books: Books, order: Order, now: datetime) -> Answer | OncewardError:
    tenant_id, wanted = order.tenant.id, order.transfer
    if order.api_key_digest not in books.live_digests:
        return Unauthorized()
    source = books.accounts.get((tenant_id, wanted.from_id))
    target = books.accounts.get((tenant_id, wanted.to_id))
    if order.preconditions:
        # No token is made for version 0, so one for an account that has gone is stale.
        versions = _versions(wanted, source.version if source else 0, target.version if target else 0)
        try:
            order.preconditions.check_token(order.token, versions, scope=order.tenant.name, purpose=_PURPOSE)
        except PreconditionFailed as error:
            return error
    # Before the rules that depend on balances: a repeat must learn that the money has already moved.
    if wanted.reference and (earlier := books.references.get((tenant_id, wanted.reference))):
        return with_headers(problem_answer(ReferenceUsed(earlier)), ("location", f"/transfers/{earlier}"))
    if source is None or target is None:
        return problem_answer(UnknownAccount(wanted.to_id if source else wanted.from_id))
    if source.currency != target.currency:
        return CurrencyMismatch(
            f"`from` holds {source.currency or 'no currency'} and `to` holds "
            f"{target.currency or 'no currency'}. A transfer stays within one currency."
        )
    if source.balance < wanted.amount:
        return problem_answer(
            InsufficientFunds(
                f"Account {wanted.from_id!r} holds less than {wanted.amount}. "
                "Add funds, then send the transfer under a new key."
            )
        )
    if target.balance > MAX_MONEY - wanted.amount:
        return problem_answer(BalanceOverflow(f"Account {wanted.to_id!r} would hold over {MAX_MONEY}."))
    transfer = _post(books, tenant_id, wanted, source, target, now)
    return json_answer(201, transfer, ("location", f"/transfers/{transfer.id}"))


def _post(
    books: Books, tenant_id: int, wanted: NewTransfer, source: Holding, target: Holding, now: datetime
) -> Transfer:
    transfer = Transfer(
        next(books.ids),
        "completed",
        wanted.from_id,
        wanted.to_id,
        wanted.amount,
        now,
        source.currency,
        wanted.reference,
    )
    source.balance -= wanted.amount
    target.balance += wanted.amount
    source.version += 1
    target.version += 1
    books.changed[tenant_id, wanted.from_id] = source
    books.changed[tenant_id, wanted.to_id] = target
    if wanted.reference:
        books.references[tenant_id, wanted.reference] = transfer.id
    books.posted.append((tenant_id, transfer))
    return transfer
