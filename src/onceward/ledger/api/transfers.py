"""/transfers and /transfer-preconditions"""

from onceward import (
    Answer,
    InvalidRequest,
    Item,
    MissingKey,
    OncewardError,
    Outcome,
    RequestTooLarge,
)
from onceward.ledger import accounts, history
from onceward.ledger.answers import json_answer
from onceward.ledger.database import Sql
from onceward.ledger.inputs import Reader
from onceward.ledger.models import AccountPair, NewTransfer, Token, TransferQuery
from onceward.ledger.postings import lost_race_for_reference
from onceward.ledger.problems import NotFound, UnknownAccount
from onceward.ledger.request import Request
from onceward.ledger.service import Service, answer_of
from onceward.ledger.tenants import Tenant
from onceward.ledger.transfers import Order, token_for
from onceward.web import HTTP_OPERATION

_NEW, _PAIR, _QUERY = Reader(NewTransfer), Reader(AccountPair), Reader(TransferQuery)


async def create_transfer(service: Service, request: Request) -> Answer:
    """Move money. Send Idempotency-Key, Transfer-Precondition, or both."""
    # The batch checks the API key in the statement that locks the accounts, at no further cost.
    # A replay or a refusal may never have reached that statement, so it is checked before it goes out.
    digest, authenticator = request.api_key_digest(), service.authenticator
    tenant = authenticator.presume(digest) or await authenticator.verify(digest)
    try:
        outcome = await _transfer(service, request, tenant, digest)
    except OncewardError as error:
        if error.status < 500:
            await authenticator.verify(digest)
        raise
    if outcome.replayed:
        await authenticator.verify(digest)
    return answer_of(outcome)


async def _transfer(service: Service, request: Request, tenant: Tenant, digest: str) -> Outcome[Answer]:
    key, token = request.idempotency_key(), request.header(b"transfer-precondition")
    if key is None and token is None:
        raise MissingKey(
            "Send an Idempotency-Key header (a new UUID for each transfer, and the same one on each retry "
            "of it), a Transfer-Precondition header, or both."
        )
    payload = None
    try:
        body = await request.body()
        payload = request.fingerprint(body) if key else None
        transfer = request.parse(_NEW, body)
    except (InvalidRequest, RequestTooLarge) as error:
        return await service.refuse(tenant, key, payload, error)
    signer = None if token is None else await service.once.preconditions()
    order = Order(tenant, digest, transfer, token, signer)
    if key is None:
        item = Item.unkeyed(scope=tenant.name, context=order)
    else:
        item = Item(scope=tenant.name, operation=HTTP_OPERATION, key=key, payload=payload, context=order)
    try:
        return await service.transfers.run(item)
    except Exception as error:
        if not lost_race_for_reference(error):
            raise
    return await service.transfers.run(item)  # which now finds the winner


async def create_precondition(service: Service, request: Request) -> Answer:
    """Get a token that lets one transfer through while both accounts are unchanged. Nothing is stored."""
    tenant = await service.authenticate(request)
    pair = request.parse(_PAIR, await request.body())

    async def version_of(sql: Sql, account_id: str) -> int:
        account = await accounts.find(sql, tenant, account_id)
        if account is None:
            raise UnknownAccount(account_id)
        return account.version

    async def versions(sql: Sql) -> tuple[int, int]:
        return await version_of(sql, pair.from_id), await version_of(sql, pair.to_id)

    signer = await service.once.preconditions()
    return json_answer(200, Token(token_for(signer, tenant, pair, *await service.read(tenant, versions))))


async def get_transfer(service: Service, request: Request) -> Answer:
    """Read a transfer."""
    tenant = await service.authenticate(request)
    transfer = await service.read(tenant, lambda sql: history.find(sql, tenant, request.tail))
    if transfer is None:
        raise NotFound("There is no transfer with this id.")
    return json_answer(200, transfer)


async def list_transfers(service: Service, request: Request) -> Answer:
    """List transfers, newest first."""
    tenant = await service.authenticate(request)
    query = _QUERY.query(request.query)
    return json_answer(200, await service.read(tenant, lambda sql: history.page(sql, tenant, query)))
