"""Onceward's tables under Django's `migrate`, `sqlmigrate` and `flush`."""

import re
import sys
import traceback
from typing import Any

from django.core.management.color import no_style
from django.db import connections, router
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.operations.base import Operation

from onceward.core.ports import Dialect
from onceward.core.runner import run_sync
from onceward.core.settings import Settings
from onceward.db.dialects import dialect_named
from onceward.db.drivers.django.links import DjangoLink
from onceward.db.migrate import LIBRARY, pending_statements
from onceward.web.django.config import library_options

LABEL = "onceward"

_VENDORS = ("sqlite", "postgresql", "mysql")
_CREATED_TABLE = re.compile(r"CREATE TABLE (?:IF NOT EXISTS )?(\w+)")
_KEPT_BY_FLUSH = {"onceward_migrations", "onceward_secrets"}


class ApplyVersion(Operation):
    """One version of the library's own SQL, unless `onceward migrate` has already applied it."""

    def __init__(self, version: int) -> None:
        self.version = version

    def describe(self) -> str:
        return f"Apply version {self.version} of Onceward's tables"

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        connection = schema_editor.connection
        if not holds_tables(connection):
            return
        dialect = _dialect(connection)
        if schema_editor.collect_sql:
            self._execute(schema_editor, dialect)
            return
        connection.ensure_connection()
        link = DjangoLink(connection)
        try:
            run_sync(dialect.prepare_migration(link))
            if self.version not in applied_versions(connection):
                self._execute(schema_editor, dialect)
                run_sync(dialect.seed(link))
        finally:
            run_sync(dialect.finish_migration(link))

    def _execute(self, schema_editor: Any, dialect: Dialect) -> None:
        first = [dialect.queries("migrations")["create"]] if self.version == 1 else []
        for statement in [*first, *dict(LIBRARY.versions(dialect))[self.version]]:
            schema_editor.execute(statement, None)

    def database_backwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        """The tables stay: without their keys, every retry would take effect again."""


def holds_tables(connection: Any) -> bool:
    return connection.vendor in _VENDORS and router.allow_migrate(connection.alias, LABEL)


def _dialect(connection: Any) -> Dialect:
    return dialect_named(connection.vendor, Settings.of(**library_options()))


def applied_versions(connection: Any) -> set[int]:
    with connection.cursor() as cursor:
        if "onceward_migrations" not in connection.introspection.table_names(cursor):
            return set()
        cursor.execute(_dialect(connection).queries("migrations")["applied"])
        return {version for component, version in cursor.fetchall() if component == LIBRARY.component}


def missing_versions(connection: Any) -> list[int]:
    applied = applied_versions(connection)
    return [version for version, _ in LIBRARY.versions(_dialect(connection)) if version not in applied]


def running_command(name: str) -> bool:
    module = f"django.core.management.commands.{name}"
    return any(
        frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_stack(sys._getframe())
    )


def after_migrate_or_flush(using: str, **signal: object) -> None:
    """Django makes and empties only the tables of models, when it flushes or when migrations are off."""
    connection = connections[using]
    if not holds_tables(connection):
        return
    # The signal does not say who sent it, and applications send it too.
    if running_command("flush"):
        statements = "\n".join(pending_statements(_dialect(connection), [LIBRARY]))
        tables = set(_CREATED_TABLE.findall(statements)) & set(connection.introspection.table_names())
        connection.ops.execute_sql_flush(
            connection.ops.sql_flush(no_style(), sorted(tables - _KEPT_BY_FLUSH))
        )
    elif running_command("migrate") and MigrationLoader.migrations_module(LABEL)[0] is None:
        with connection.schema_editor() as editor:
            for version in missing_versions(connection):
                ApplyVersion(version).database_forwards(LABEL, editor, None, None)
