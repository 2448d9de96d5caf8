"""Runs a command's work on its database, and turns whatever goes wrong there into one line."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import unquote

import click

from onceward import AsyncOnceward, InvalidRequest, OncewardError
from onceward.ledger.database import connect

# Greedy, because people leave "@" and "/" unescaped in passwords.
_USER_PASSWORD = re.compile(r"^[^/]*//[^:@/]*:(.*)@", re.DOTALL)
_QUERY_PASSWORD = re.compile(r"password=([^&]*)", re.IGNORECASE)


class Failure(click.ClickException):
    """The command could not do its job. Status 1 is left for what it finds."""

    exit_code = 2


def with_database[T](
    url: str,
    work: Callable[[AsyncOnceward], Awaitable[T]],
    *,
    must_exist: bool = False,
    opener: Callable[[str], AsyncOnceward] = connect,
) -> T:
    url = url.strip()
    if must_exist and url.lower().startswith("sqlite:///") and not Path(url[10:]).exists():
        raise Failure(f"There is no database at {url}. Name one with --db.")

    async def run() -> T:
        async with opener(url) as once:
            return await work(once)

    try:
        return asyncio.run(run())
    except click.ClickException, BrokenPipeError:
        raise
    except InvalidRequest as error:
        raise Failure(str(error)) from None
    except Exception as error:
        raise Failure(_explain(url, error)) from None


def _explain(url: str, error: Exception) -> str:
    passwords = [*_USER_PASSWORD.findall(url), *_QUERY_PASSWORD.findall(url)]
    if any(re.search(r"[@/?#\[\]]", password) for password in passwords):
        # The driver took parts of the password for the host or the port, and its message may quote them.
        return "Cannot use the database. Percent-encode any of @ / ? # [ ] in the URL's password."
    cause = error.__cause__ if isinstance(error, OncewardError) and error.status == 503 else None
    reason = str(cause or error) or "it did not answer in time"
    if re.match(r"no such table|relation .* does not exist", reason):
        reason += ". Run `onceward migrate` first"
    for password in filter(None, passwords):
        reason = re.sub(
            rf"(?<!\w)({re.escape(password)}|{re.escape(unquote(password))})(?!\w)", "***", reason
        )
    return " ".join(f"Cannot use the database{_place(url)}: {reason.rstrip('.')}.".split())


def _place(url: str) -> str:
    if url.lower().startswith("sqlite:///"):
        return f" at {url}"
    _, found, rest = url.partition("://")
    return f" at {rest.partition('?')[0].rpartition('@')[2]}" if found else ""
