"""`onceward events`"""

from collections.abc import AsyncIterator
from typing import Any, get_args

import click
import msgspec

from onceward import AsyncOnceward, EventInfo, InFlight, InvalidRequest, UnknownEvent, UnsafeResend
from onceward.cli.operator import application_db, with_application
from onceward.cli.output import Listing, Progress, escaped, json_option, print_one
from onceward.hops.events import EventState

_COLUMNS = ("id", "type", "destination", "stream", "state", "attempts", "created_at", "due_at", "last_error")
_PAGE = 1000

_ids = click.argument("ids", nargs=-1, metavar="ID...")
_all_parked = click.option("--all-parked", is_flag=True, help="Every parked event, instead of those named.")


@click.group()
def events() -> None:
    """Inspect, resend, discard and purge the outbox's events.

    Exit status: 0 done, 1 an event was not found or was refused, 2 the command could not run.
    """


@events.command("list")
@application_db
@click.option("--state", type=click.Choice(get_args(EventState), case_sensitive=False))
@click.option("--destination")
@click.option("--stream")
@click.option("--limit", type=click.IntRange(1), help="Stop after this many.")
@json_option
def list_events(db: str, limit: int | None, as_json: bool, **filters: Any) -> None:
    """List events, oldest first."""

    async def work(once: AsyncOnceward) -> None:
        with Listing(_COLUMNS, as_json=as_json, empty="No events.") as listing:
            async for event in _each(once, filters):
                listing.add(msgspec.structs.asdict(event))
                if listing.count == limit:
                    break

    with_application(db, work)


@events.command()
@click.argument("id")
@application_db
@json_option
def show(id: str, db: str, as_json: bool) -> None:
    """Show one event, with its data."""
    event = with_application(db, lambda once: once.outbox.look_up(id))
    if event is None:
        raise click.ClickException("There is no event with this id. Sent ones are purged after a while.")
    fields = msgspec.structs.asdict(event)
    fields["data"] = msgspec.Raw(fields.pop("body"))
    print_one(fields, as_json=as_json)


@events.command()
@application_db
@json_option
def stats(db: str, as_json: bool) -> None:
    """Show how many events wait, the age of the oldest, and how many are parked."""
    print_one(msgspec.structs.asdict(with_application(db, lambda once: once.outbox.stats())), as_json=as_json)


@events.command()
@_ids
@_all_parked
@click.option("--force", is_flag=True, help="Even if the receiver may have forgotten the id, and act twice.")
@application_db
@json_option
def resend(ids: tuple[str, ...], all_parked: bool, force: bool, db: str, as_json: bool) -> None:
    """Have a relay send events again, each under its own id."""
    _change("resend", {"force": force}, "queued", ids, all_parked, db, as_json)


@events.command()
@_ids
@application_db
@json_option
def discard(ids: tuple[str, ...], db: str, as_json: bool) -> None:
    """Give up on unsent events, so that their streams go on. Until they are purged, resend undoes it."""
    _change("discard", {}, "discarded", ids, False, db, as_json)


@events.command()
@application_db
@json_option
def purge(db: str, as_json: bool) -> None:
    """Remove the sent and discarded events whose retention is over. Running relays do this as they go."""
    with Progress("events removed") as progress:
        removed = with_application(db, lambda once: once.outbox.purge(progress=progress))
    print_one({"removed": removed}, as_json=as_json)


def _change(
    method: str,
    options: dict[str, bool],
    done: str,
    ids: tuple[str, ...],
    all_parked: bool,
    db: str,
    as_json: bool,
) -> None:
    if bool(ids) == all_parked:
        raise click.UsageError(f"Name the events by their ids{', or give --all-parked' if options else ''}.")

    async def work(once: AsyncOnceward) -> int:
        refused = 0
        with (
            Listing(("id", "result"), as_json=as_json, empty="No events.") as out,
            Progress("events") as seen,
        ):
            async for id in _chosen(once, ids):
                try:
                    await getattr(once.outbox, method)(id, **options)
                except (UnknownEvent, UnsafeResend, InFlight, InvalidRequest) as error:
                    refused += 1
                    click.echo(f"{escaped(id)}: {str(error).replace('with force', 'with --force')}", err=True)
                    out.add({"id": id, "result": error.code})
                else:
                    out.add({"id": id, "result": done})
                seen(out.count)
        return refused

    if with_application(db, work):
        raise SystemExit(1)


async def _chosen(once: AsyncOnceward, ids: tuple[str, ...]) -> AsyncIterator[str]:
    for id in dict.fromkeys(ids):
        yield id
    if not ids:
        async for event in _each(once, {"state": "parked"}):
            yield event.id


async def _each(once: AsyncOnceward, filters: dict[str, Any]) -> AsyncIterator[EventInfo]:
    after = None
    while page := await once.outbox.events(**filters, after=after, limit=_PAGE):
        for event in page:
            yield event
        after = page[-1]
