"""`onceward tenants`"""

from collections.abc import Awaitable, Callable

import click

from onceward import AsyncOnceward, InvalidRequest
from onceward.cli.database import with_database
from onceward.cli.options import Duration, db_option, option
from onceward.ledger import tenants as registry
from onceward.ledger.database import MIGRATIONS, Sql


def _atomically[T](db: str, work: Callable[[Sql], Awaitable[T]], *, set_up: bool = False) -> T:
    async def run(once: AsyncOnceward) -> T:
        if set_up:
            await once.migrate(MIGRATIONS)
        return await once.atomic(lambda connection: work(Sql.on(connection)))

    return with_database(db, run, must_exist=not set_up)


@click.group()
def tenants() -> None:
    """Manage tenants and their API keys."""


@tenants.command()
@click.argument("name")
@db_option
def add(name: str, db: str) -> None:
    """Make a tenant with no accounts, and print its API key."""

    async def work(sql: Sql) -> str:
        tenant = await registry.add(sql, name.strip())
        if tenant is None:
            raise InvalidRequest(f"There is already a tenant {name!r}. `tenants rotate` gives it a new key.")
        return await registry.issue_key(sql, tenant)

    click.echo(_atomically(db, work, set_up=True))


@tenants.command()
@click.argument("name")
@db_option
@option("--grace", default="0s", type=Duration(may_be_zero=True), help="How long the old keys still work.")
def rotate(name: str, db: str, grace: float) -> None:
    """Replace a tenant's API key, and print the new one."""

    async def work(sql: Sql) -> str:
        tenant = await registry.lock(sql, name.strip())
        await registry.revoke_keys(sql, tenant, grace_s=grace)
        return await registry.issue_key(sql, tenant)

    click.echo(_atomically(db, work))


@tenants.command()
@click.argument("name")
@db_option
def revoke(name: str, db: str) -> None:
    """Stop all of a tenant's API keys at once. Its books stay."""

    async def work(sql: Sql) -> None:
        await registry.revoke_keys(sql, await registry.lock(sql, name.strip()))

    _atomically(db, work)
    click.echo(f"Revoked the API keys of {name}.")


@tenants.command("list")
@db_option
def list_tenants(db: str) -> None:
    """Print each tenant's name, and whether it has a working API key."""
    for name, keys in _atomically(db, registry.count_live_keys).items():
        click.echo(f"{name}\t{'active' if keys else 'revoked'}")
