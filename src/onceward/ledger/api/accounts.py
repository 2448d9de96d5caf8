"""/accounts"""

from urllib.parse import quote

from onceward import Answer, Preconditions
from onceward.ledger import accounts
from onceward.ledger.answers import json_answer
from onceward.ledger.database import Sql
from onceward.ledger.inputs import Reader
from onceward.ledger.models import Account, AccountChange, NewAccount, PageQuery
from onceward.ledger.problems import AccountExists, AccountNotEmpty, UnknownAccount
from onceward.ledger.request import Request
from onceward.ledger.service import Service
from onceward.ledger.tenants import Tenant
from onceward.web import problem_answer

_NEW, _CHANGE, _QUERY = Reader(NewAccount), Reader(AccountChange), Reader(PageQuery)


def _etag(signer: Preconditions, tenant: Tenant, account: Account) -> tuple[str, str]:
    return "etag", signer.etag(account.id, account.version, scope=tenant.name)


def _location(account: Account) -> tuple[str, str]:
    # Dots too, or clients would resolve the ids "." and ".." as steps in the path.
    segment = quote(account.id, safe="") if account.id.strip(".") else "%2E" * len(account.id)
    return "location", f"/accounts/{segment}"


async def create_account(service: Service, request: Request) -> Answer:
    """Open an account. Its opening balance is an entry against the tenant's equity."""
    tenant = await service.authenticate(request)
    signer = await service.once.preconditions()

    async def work(sql: Sql, body: bytes) -> Answer:
        new = request.parse(_NEW, body)
        account = await accounts.create(sql, tenant, new)
        if account is None:
            return problem_answer(
                AccountExists(f"There is already an account {new.id!r}. Choose another id.")
            )
        return json_answer(201, account, _location(account), _etag(signer, tenant, account))

    return await service.write(tenant, request, work)


async def list_accounts(service: Service, request: Request) -> Answer:
    """List accounts, in the order of their ids."""
    tenant = await service.authenticate(request)
    query = _QUERY.query(request.query)
    page = await service.read(tenant, lambda sql: accounts.page(sql, tenant, query))
    versions = [page.next, *((account.id, account.version) for account in page.items)]
    signer = await service.once.preconditions()
    return _unless_cached(request, page, ("etag", signer.etag("", versions, scope=tenant.name)))


async def get_account(service: Service, request: Request) -> Answer:
    """Read an account, and its ETag."""
    tenant = await service.authenticate(request)
    account = await service.read(tenant, lambda sql: accounts.find(sql, tenant, request.tail))
    if account is None:
        raise UnknownAccount(request.tail)
    return _unless_cached(request, account, _etag(await service.once.preconditions(), tenant, account))


def _unless_cached(request: Request, value: object, etag: tuple[str, str]) -> Answer:
    cached = request.header(b"if-none-match") or ""
    if cached.strip() == "*" or etag[1] in cached:
        return Answer(304, [etag])
    return json_answer(200, value, etag)


async def rename_account(service: Service, request: Request) -> Answer:
    """Rename an account, if it has not changed since its ETag was read."""
    tenant = await service.authenticate(request)
    signer = await service.once.preconditions()

    async def work(sql: Sql, body: bytes) -> Answer:
        change = request.parse(_CHANGE, body)
        account = await accounts.find(sql, tenant, request.tail, lock=True)
        if account is None:
            return problem_answer(UnknownAccount(request.tail))
        signer.check_etag(request.header(b"if-match"), account.id, account.version, scope=tenant.name)
        account = await accounts.rename(sql, tenant, account.id, change.name)
        return json_answer(200, account, _etag(signer, tenant, account))

    return await service.write(tenant, request, work)


async def delete_account(service: Service, request: Request) -> Answer:
    """Delete an empty account. Its history stays, and its id can be used again."""
    tenant = await service.authenticate(request)
    signer = await service.once.preconditions()

    async def work(sql: Sql, body: bytes) -> Answer:
        account = await accounts.find(sql, tenant, request.tail, lock=True)
        if account is None:
            return problem_answer(UnknownAccount(request.tail))
        if_match = request.header(b"if-match")
        signer.check_etag(if_match, account.id, account.version, scope=tenant.name, required=False)
        if account.balance:
            return problem_answer(AccountNotEmpty("Move the balance to another account first."))
        await accounts.delete(sql, tenant, account.id)
        return Answer(204)

    return await service.write(tenant, request, work)
