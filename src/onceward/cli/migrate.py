"""`onceward migrate`"""

import click

from onceward import AsyncOnceward
from onceward.cli.database import with_database
from onceward.cli.options import db_option, option
from onceward.ledger.database import MIGRATIONS


@click.command()
@db_option
@option("--sql", is_flag=True, help="Print the SQL for an empty database, without connecting.")
def migrate(db: str, sql: bool) -> None:
    """Make or upgrade the tables. Many processes may do so at once."""

    async def work(once: AsyncOnceward) -> str:
        if sql:
            return once.migration_sql(MIGRATIONS).rstrip()
        await once.migrate(MIGRATIONS)
        return "The database is up to date."

    click.echo(with_database(db, work))
