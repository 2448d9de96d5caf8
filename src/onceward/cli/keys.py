"""`onceward keys`"""

from typing import Any, get_args

import click
import msgspec

from onceward import Answer, AsyncOnceward, InFlight, StoredKey
from onceward.cli.database import Failure
from onceward.cli.operator import Name, application_db, spellings, with_application
from onceward.cli.output import Listing, Progress, escaped, json_option, print_one
from onceward.core.http import HTTP_OPERATION
from onceward.db.keys import KeyState

_COLUMNS = ("scope", "operation", "key", "state", "completed_at", "expires_at", "result_bytes")
_MOST_SHOWN = 100

_scope = click.option("--scope", type=Name("scope"), help="Only this caller's keys. Much faster.")
_operation = click.option(
    "--operation", type=Name("operation"), help=f'Only this operation. HTTP routes share "{HTTP_OPERATION}".'
)


@click.group()
def keys() -> None:
    """Inspect, erase and purge the records in any application's database."""


@keys.command("list")
@application_db
@_scope
@_operation
@click.option("--state", type=click.Choice(get_args(KeyState), case_sensitive=False))
@click.option("--limit", type=click.IntRange(min=1), help="Stop after this many.")
@json_option
def list_keys(db: str, limit: int | None, as_json: bool, **search: Any) -> None:
    """Print records in order of scope, operation and key, without their answers."""

    async def work(once: AsyncOnceward) -> None:
        with Listing(_COLUMNS, as_json=as_json, empty="No keys match.") as listing, _reading() as progress:
            async for key in once.list_keys(**search, progress=progress):
                listing.add(msgspec.structs.asdict(key))
                if listing.count == limit:
                    return

    with_application(db, work)


@keys.command()
@click.argument("key", type=Name("key"))
@application_db
@_scope
@_operation
@click.option("--result", is_flag=True, help="Also print the stored answer, which may hold personal data.")
@json_option
def show(key: str, db: str, scope: str | None, operation: str | None, result: bool, as_json: bool) -> None:
    """Print what happened to KEY, in each scope and operation that has it. Exits with 1 if none does."""

    async def work(once: AsyncOnceward) -> list[dict[str, Any]]:
        found = [_details(each, result) for each in await _find(once, key, scope, operation, values=True)]
        if found or scope is None:
            return found
        # Work in the database has no record until it commits, only a lock.
        wanted = {"scope": scope, "operation": operation or HTTP_OPERATION, "key": key}
        info = None if once.dialect == "sqlite" else await once.look_up(**wanted)
        return [{**dict.fromkeys(_COLUMNS), **wanted, "state": info.state}] if info else []

    rows = with_application(db, work)
    if as_json:
        columns = [*_COLUMNS, "status", *(["result"] if result else [])]
        with Listing(columns, as_json=True, empty="") as listing:
            for row in rows:
                listing.add({**dict.fromkeys(columns), **row})
    else:
        for number, row in enumerate(rows):
            click.echo("\n" if number else "", nl=False)
            print_one(row, as_json=False)
    if not rows:
        click.echo(
            f"No record of {escaped(key)}. It never committed, is still running, or has expired.", err=True
        )
        raise SystemExit(1)


@keys.command()
@click.argument("key", type=Name("key"), required=False)
@application_db
@click.option("--scope", type=Name("scope"), required=True, help="Whose answers to erase.")
@click.option("--operation", type=Name("operation"), help="Needed if several operations have KEY.")
@click.option("--all", "everything", is_flag=True, help="Erase all of the scope's answers.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
def erase(
    key: str | None, db: str, scope: str, operation: str | None, everything: bool, yes: bool, as_json: bool
) -> None:
    """Remove the answer stored for KEY, or with --all for a whole scope. The keys still block a repeat.

    Exits with 1 if there is no such key or scope, or if unfinished operations were left.
    """
    if (key is None) != everything or (everything and operation):
        raise click.UsageError("Give either a KEY, or --all without --operation.")
    if not yes:
        what = "every answer" if key is None else f"the answer to {escaped(key)}"
        click.confirm(f"Erase {what} in scope {escaped(scope)}, for good?", abort=True, err=True)
    outcome = with_application(
        db, lambda once: _erase_all(once, scope) if key is None else _erase_one(once, key, scope, operation)
    )
    erased, unfinished = outcome or (0, 0)
    print_one({"erased": erased, "unfinished": unfinished}, as_json=as_json)
    if outcome is None:
        click.echo(f"Scope {escaped(scope)} has no {'keys' if key is None else 'such key'}.", err=True)
    elif unfinished:
        click.echo("Unfinished operations keep their data. Erase again once they have ended.", err=True)
    if outcome is None or unfinished:
        raise SystemExit(1)


@keys.command()
@application_db
@json_option
def purge(db: str, as_json: bool) -> None:
    """Remove every expired record now, in small batches. Writes do this as they go."""
    with Progress("records removed") as progress:
        removed = with_application(db, lambda once: once.purge(progress=progress))
    print_one({"removed": removed}, as_json=as_json)


def _reading() -> Progress:
    return Progress("records read")


async def _find(
    once: AsyncOnceward, key: str, scope: str | None, operation: str | None, *, values: bool = False
) -> list[StoredKey]:
    found: list[StoredKey] = []
    for spelling in spellings(key):
        with _reading() as progress:
            async for each in once.list_keys(
                scope=scope, operation=operation, key=spelling, values=values, progress=progress
            ):
                found.append(each)
                if len(found) > _MOST_SHOWN:
                    raise Failure(f"Over {_MOST_SHOWN} records have this key. Give --scope and --operation.")
        if found:
            break
    return found


def _details(key: StoredKey, with_result: bool) -> dict[str, Any]:
    row = msgspec.structs.asdict(key)
    value = row.pop("value")
    if isinstance(value, Answer):
        row["status"] = value.status
        try:
            value = {"headers": value.headers, "body": value.body.decode()}
        except UnicodeDecodeError:
            value = {"headers": value.headers, "body_base64": value.body}
    return {**row, "result": value} if with_result else row


async def _erase_one(
    once: AsyncOnceward, key: str, scope: str, operation: str | None
) -> tuple[int, int] | None:
    found = await _find(once, key, scope, operation)
    if len(found) > 1:
        names = ", ".join(escaped(each.operation) for each in found)
        raise Failure(f"Several operations have this key: {names}. Choose one with --operation.")
    if not found:
        return None
    try:
        return int(await once.erase(scope=scope, operation=found[0].operation, key=found[0].key)), 0
    except InFlight:
        return 0, 1


async def _erase_all(once: AsyncOnceward, scope: str) -> tuple[int, int] | None:
    with Progress("answers erased") as progress:
        erased = await once.erase_scope(scope, progress=progress)
    seen = unfinished = 0
    with _reading() as progress:
        async for each in once.list_keys(scope=scope, progress=progress):
            seen += 1
            unfinished += each.completed_at is None
    return (erased, unfinished) if seen or erased else None
