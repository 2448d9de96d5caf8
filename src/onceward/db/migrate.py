"""Versioned migrations, which any number of processes may start at once."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from importlib.resources.abc import Traversable

from onceward.core.errors import SetupError
from onceward.core.ports import Dialect, Link

_FILE_NAME = re.compile(r"(\d+)_\w+\.sql")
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
        folder = self.folder / dialect.name
        if not folder.is_dir():
            raise SetupError(f"The {self.component} tables are not available on {dialect.name}.")
        named = ((_FILE_NAME.fullmatch(file.name), file) for file in folder.iterdir())
        for version, file in sorted(
            ((int(name[1]), file) for name, file in named if name), key=lambda v: v[0]
        ):
            statements = [
                sql.strip() for sql in _END_OF_STATEMENT.split(file.read_text("utf-8")) if sql.strip()
            ]
            if self is LIBRARY:  # an application's own SQL is sent as it stands
                statements = list(filter(None, map(dialect.respell, statements)))
            yield (
                version,
                [*statements, f"INSERT INTO onceward_migrations VALUES ('{self.component}', {version})"],
            )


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
