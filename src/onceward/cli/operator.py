"""Opens any application's database for an operator's command, and creates nothing in it."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import click

from onceward import AsyncOnceward, OncewardError, SetupError
from onceward.cli.database import with_database
from onceward.cli.options import option
from onceward.core.keys import check_key, check_name, unquote
lazy from onceward.db.drivers.sqlite import SqliteDriver

# The part after "+" names the application's driver, which need not be the one that is used here.
_SCHEME = re.compile(r"(sqlite|postgres|postgresql|cockroachdb|yugabytedb|mysql|mariadb)(\+\w+)?://", re.I)

application_db = option(
    "--db",
    default="sqlite:///onceward.db",
    metavar="URL",
    help="sqlite:///file, or a postgresql:// or mysql:// URL.",
)


def with_application[T](
    url: str, work: Callable[[AsyncOnceward], Awaitable[T]], *, must_exist: bool = True, **options: Any
) -> T:
    url = url.strip()
    if scheme := _SCHEME.match(url):
        name = {"sqlite": "sqlite", "mysql": "mysql", "mariadb": "mysql"}.get(scheme[1].lower(), "postgresql")
        url = f"{name}://{url[scheme.end() :]}"
        if name == "sqlite":  # the query holds options for the application's driver
            url = url.partition("?")[0]
    return with_database(url, work, must_exist=must_exist, opener=partial(_open, **options))


def _open(url: str, **options: Any) -> AsyncOnceward:
    if url.startswith("sqlite:///") and url[10:] not in ("", ":memory:"):
        return AsyncOnceward(SqliteDriver(url[10:], 1, asynchronous=True, as_found=True), **options)
    if not _SCHEME.match(url):
        raise SetupError("The URL must start with sqlite:///, postgresql:// or mysql://.")
    return AsyncOnceward(url, **options)


def spellings(key: str) -> list[str]:
    """The key as it was typed, and then as a header with that value would have been stored."""
    return list(filter(None, dict.fromkeys((key, unquote(key)))))


class Name(click.types.StringParamType):
    """A scope, an operation or a key. Pasting may add line ends, which no stored name has."""

    def __init__(self, name: str) -> None:
        self.name = name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        text = str(value).strip("\ufeff\t\r\n")
        try:
            return check_key(text) if self.name == "key" else check_name(self.name, text)
        except OncewardError as error:
            self.fail(str(error), param, ctx)
