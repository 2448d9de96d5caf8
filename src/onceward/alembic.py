"""Onceward's tables in an application's Alembic revisions. Importing this hides them from autogenerate."""

import re
from collections.abc import Sequence
from typing import Any

from alembic import op
from alembic.autogenerate import comparators
from alembic.util import DispatchPriority
from sqlalchemy import Connection

from onceward.core.ports import Dialect, Link, Mode
from onceward.core.runner import run_sync
from onceward.core.settings import Settings
from onceward.db import migrate
from onceward.db.dialects import dialect_named
from onceward.db.drivers.sqlalchemy.links import Checkout, CursorLink

__all__ = ["downgrade", "upgrade"]

_CREATED = re.compile(r"^CREATE (TABLE|SEQUENCE|FUNCTION) (?:IF NOT EXISTS )?(onceward_\w+)", re.MULTILINE)


class _InGreenlet(Checkout):
    async def call(self, function: Any, *args: Any) -> Any:
        """An async engine's revisions already run inside `run_sync`."""
        return function(*args)


class _RevisionLink(CursorLink):
    async def begin(self, mode: Mode) -> None:
        checkout = self._checkout
        if checkout.dialect.name == "sqlite" and not checkout.raw.in_transaction:
            await self.execute("BEGIN IMMEDIATE")  # or each CREATE would commit by itself


def _link(connection: Connection) -> Link:
    if not connection.in_transaction():
        connection.begin()
    return _RevisionLink(_InGreenlet(connection.engine.pool, connection.connection))


def _dialect(claim: Any = "auto") -> Dialect:
    return dialect_named(op.get_context().dialect.name, Settings.of(claim=claim))


def upgrade(*, claim: str = "auto") -> None:
    """Make whichever of Onceward's tables the database lacks. `claim` is the option given to `Onceward`."""
    dialect = _dialect(claim)
    if op.get_context().as_sql:
        _print(migrate.pending_statements(dialect, [migrate.LIBRARY]))
        return
    link = _link(op.get_bind())
    run_sync(link.begin(Mode()))
    run_sync(migrate.apply(link, dialect, [migrate.LIBRARY]))


def downgrade() -> None:
    """Drop all of Onceward's tables, and with them every recorded key."""
    created = _CREATED.findall("\n".join(migrate.pending_statements(_dialect(), [migrate.LIBRARY])))
    for kind, name in reversed(created):
        op.execute(f"DROP {kind} IF EXISTS {name}")


def _print(statements: Sequence[str]) -> None:
    """Not through `op.execute`, which would read colons and percent signs as parameters."""
    for sql in statements:
        op.get_context().impl.static_output(f"{sql};")


def _is_ours(operation: object) -> bool:
    return str(getattr(operation, "table_name", "")).startswith("onceward_")


@comparators.dispatch_for("schema", priority=DispatchPriority.LAST)
def _leave_our_tables(context: object, operations: Any, schemas: object) -> None:
    operations.ops[:] = [each for each in operations.ops if not _is_ours(each)]
