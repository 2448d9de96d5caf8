"""`onceward migrate`"""

import click

from onceward import AsyncOnceward
from onceward.cli.database import with_database
from onceward.cli.operator import application_db, with_application
from onceward.cli.options import option
from onceward.ledger.database import MIGRATIONS


@click.command()
@application_db
@option("--sql", is_flag=True, help="Print the SQL for an empty database, without connecting.")
@option("--library", is_flag=True, help="Only the library's tables, for an application of your own.")
@option(
    "--claim",
    type=click.Choice(["auto", "index"], case_sensitive=False),
    default="auto",
    help="With --library: index gives the tables for CockroachDB, YugabyteDB and Citus.",
)
def migrate(db: str, sql: bool, library: bool, claim: str) -> None:
    """Make or upgrade the tables. Many processes may do so at once."""
    if not library and (claim != "auto" or db.strip().lower().startswith(("mysql", "mariadb"))):
        raise click.UsageError("The transfer service needs SQLite or PostgreSQL. Add --library.")
    more = () if library else (MIGRATIONS,)

    async def work(once: AsyncOnceward) -> str:
        if sql:
            return once.migration_sql(*more).rstrip()
        await once.migrate(*more)
        return "The database is up to date."

    click.echo(
        with_application(db, work, must_exist=False, claim=claim) if library else with_database(db, work)
    )
