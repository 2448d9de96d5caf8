"""One way to run the ledger's SQL on an asyncpg or an aiosqlite connection. Parameters are `$1`, `$2`..."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from importlib.resources import files
from typing import Any, ClassVar

import aiosqlite
import msgspec

from onceward import AsyncOnceward, Migrations, SetupError

MIGRATIONS = Migrations("ledger", files("onceward.ledger") / "migrations")

Rows = Sequence[Any]

_POSTGRES_SCHEME = re.compile(r"postgres(ql)?(\+\w+)?://", re.IGNORECASE)
_PARAMETER = re.compile(r"\$(?=\d)")
_CHUNK_ROWS = 5000


def connect(url: str, **options: Any) -> AsyncOnceward:
    url = url.strip()
    if scheme := _POSTGRES_SCHEME.match(url):
        url = f"postgresql+asyncpg://{url[scheme.end() :]}"
    elif not url.lower().startswith("sqlite:"):
        raise SetupError("The database URL must start with sqlite:/// or postgresql://.")
    return AsyncOnceward(url, **options)


class Sql(ABC):
    for_update: ClassVar[str]
    among_first_parameter: ClassVar[str]
    among_rows: ClassVar[str]  # probes an index for each row of a subquery

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    @staticmethod
    def on(connection: Any) -> Sql:
        return (Sqlite if isinstance(connection, aiosqlite.Connection) else Postgres)(connection)

    @abstractmethod
    def array(self, values: list[str]) -> object:
        """The parameter for `among_first_parameter`."""

    @abstractmethod
    async def rows(self, query: str, *parameters: object) -> Rows: ...

    @abstractmethod
    def chunks(self, query: str) -> AsyncIterator[Rows]:
        """A long result, in bounded memory."""

    async def row(self, query: str, *parameters: object) -> Any:
        rows = await self.rows(query, *parameters)
        return rows[0] if rows else None

    async def page(self, query: str, *parameters: object) -> Rows:
        """The first rows in an index's order."""
        return await self.rows(query, *parameters)


class Postgres(Sql):
    for_update = "FOR NO KEY UPDATE"
    among_first_parameter = "= ANY ($1)"
    among_rows = "= ANY (ARRAY({}))"

    def array(self, values: list[str]) -> object:
        return values

    async def rows(self, query: str, *parameters: object) -> Rows:
        rows: Rows = await self.connection.fetch(query, *parameters)
        return rows

    async def page(self, query: str, *parameters: object) -> Rows:
        # A tenant that is larger than the statistics say would be read whole, and sorted, for every page.
        await self.connection.execute("SET LOCAL enable_sort = off")
        return await self.rows(query, *parameters)

    async def chunks(self, query: str) -> AsyncIterator[Rows]:
        cursor = await self.connection.cursor(query)
        while rows := await cursor.fetch(_CHUNK_ROWS):
            yield rows


class Sqlite(Sql):
    for_update = ""  # a transaction that writes has the whole file
    among_first_parameter = "IN (SELECT value FROM json_each($1))"
    among_rows = "IN ({})"

    def array(self, values: Sequence[object]) -> object:
        return msgspec.json.encode(values).decode()

    async def rows(self, query: str, *parameters: object) -> Rows:
        rows: Rows = await self.connection.execute_fetchall(_PARAMETER.sub("?", query), parameters)
        return rows

    async def chunks(self, query: str) -> AsyncIterator[Rows]:
        async with self.connection.execute(query) as cursor:
            while rows := await cursor.fetchmany(_CHUNK_ROWS):
                yield rows
