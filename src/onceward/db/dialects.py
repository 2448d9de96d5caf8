"""Finds the dialect for a kind of database."""

from onceward.core.errors import SetupError
from onceward.core.ports import Dialect
from onceward.core.settings import Settings
lazy from onceward.db.any_postgres import AnyPostgres
lazy from onceward.db.mysql import MySql
lazy from onceward.db.sqlite import Sqlite


def dialect_named(name: str, settings: Settings) -> Dialect:
    """`name` is what SQLAlchemy or Django calls the database."""
    if name == "sqlite":
        return Sqlite()
    if name in ("postgresql", "cockroachdb", "yugabytedb"):
        return AnyPostgres(by_index=settings.claim == "index" or name != "postgresql")
    if name in ("mysql", "mariadb"):
        return MySql()
    raise SetupError(f"Onceward does not support {name}. Use PostgreSQL, SQLite, MySQL or MariaDB.")
