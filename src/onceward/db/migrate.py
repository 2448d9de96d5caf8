"""Versioned migrations, which any number of processes may start at once."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from importlib.resources.abc import Traversable

from onceward.core.errors import SetupError
from onceward.core.ports import Dialect, Link

_FILE_NAME = re.compile(r"([0-9]{1,9})_\w+\.sql", re.IGNORECASE)
_END_OF_STATEMENT = re.compile(r";[ \t]*\n(?:[ \t]*\n|\Z)")


@dataclass(frozen=True)
class Migrations:
    """Files named `<folder>/<dialect>/0001_name.sql`, in which a blank line follows each statement."""

    component: str
    folder: Traversable

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z0-9_]{1,64}", self.component):
            raise SetupError("A component's name is 1 to 64 lower-case letters, digits and underscores.")

    def versions(self, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
        for version, file in sorted(self._files(dialect.name).items()):
            parts = _END_OF_STATEMENT.split(file.read_text("utf-8-sig"))
            statements = [sql.strip() for sql in parts if sql.strip()]
            if self is LIBRARY:  # an application's own SQL is sent as it stands
                statements = list(filter(None, map(dialect.respell, statements)))
            yield (
                version,
                [*statements, f"INSERT INTO onceward_migrations VALUES ('{self.component}', {version})"],
            )

    def _files(self, dialect: str) -> dict[int, Traversable]:
        folder = self.folder / dialect
        if not folder.is_dir():
            raise SetupError(f"The {self.component} tables are not available on {dialect}.")
        found: dict[int, Traversable] = {}
        for file in folder.iterdir():
            if file.name.startswith(".") or not file.name.lower().endswith(".sql"):
                continue
            if not (name := _FILE_NAME.fullmatch(file.name)):
                raise SetupError(f"The migration {file.name} needs a name like 0001_orders.sql.")
            if (other := found.setdefault(int(name[1]), file)) is not file:
                raise SetupError(f"The migrations {other.name} and {file.name} have the same number.")
        return found


LIBRARY = Migrations("onceward", files("onceward.db") / "migrations")


def pending_statements(
    dialect: Dialect, components: Sequence[Migrations], applied: Collection[tuple[str, int]] = ()
) -> list[str]:
    statements = [] if applied else [dialect.queries("migrations")["create"]]
    for migrations in components:
        for version, each in migrations.versions(dialect):
            if (migrations.component, version) not in applied:
                statements += each
    return statements


async def missing_statements(link: Link, dialect: Dialect, components: Sequence[Migrations]) -> list[str]:
    """In an open transaction, which now keeps other migrators out: what the database still lacks."""
    exists = await dialect.prepare_migration(link)
    rows = await link.fetch(dialect.queries("migrations")["applied"], {}) if exists else ()
    return pending_statements(dialect, components, {(component, version) for component, version in rows})


async def apply(link: Link, dialect: Dialect, components: Sequence[Migrations]) -> None:
    """In an open transaction. A database that a later release migrated is left as it is."""
    try:
        for statement in await missing_statements(link, dialect, components):
            await link.execute(statement)
        await dialect.seed(link)
    finally:
        await dialect.finish_migration(link)
