"""`once.outbox`: events that commit with their effect, and what operators can do about them."""

import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Unpack, get_args

from onceward.core.errors import InFlight, InvalidRequest, SetupError
from onceward.core.records import moment
from onceward.core.runner import blocking
from onceward.core.settings import count
from onceward.core.store import PURGE_BATCH_ROWS, Store
from onceward.core.transaction import current
from onceward.db.own import own_transaction
from onceward.db.upkeep import let_others_write
from onceward.hops.events import (
    DEFAULT_DESTINATION,
    Delivery,
    Event,
    EventInfo,
    EventState,
    OutboxStats,
    UnknownEvent,
    UnsafeResend,
    check_label,
    row_for,
)
from onceward.hops.outbox_table import Table
from onceward.hops.relay import AsyncRelay, Pump, Relay
from onceward.hops.relay_policy import RelayOptions

_MAX_PAGE = 10_000


class _Operations:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._running: set[Pump] = set()  # this process's relays, which a commit wakes

    async def _emit(self, events: Iterable[Event]) -> list[str]:
        store = self._store
        transaction = current(store.driver.source)
        if transaction is None:
            raise SetupError(
                "An event must commit with its effect, and this code has no transaction to join. "
                "Emit it inside a protected route, a consumer, once.run() or once.atomic()."
            )
        rows = [row_for(event, store.settings.max_result_bytes) for event in events]
        if not rows:
            return []
        transaction.touch()
        try:
            await transaction.link.before_event()
            await Table(store.dialect, transaction.link).insert(rows)
        except Exception as error:
            transaction.note(error)
            raise
        if self._running:
            transaction.hooks.append(self._wake)
        return [row["event_id"] for row in rows]

    def _wake(self) -> None:
        for pump in tuple(self._running):
            pump.wake()

    async def _with_table[T](self, work: Callable[[Table], Awaitable[T]], *, read_only: bool = False) -> T:
        store = self._store
        return await own_transaction(
            store, lambda link: work(Table(store.dialect, link)), read_only=read_only
        )


class AsyncOutbox(_Operations):
    """`AsyncOnceward.outbox`"""

    async def emit(
        self, type: str, data: Any = None, *, stream: Any = None, destination: str = DEFAULT_DESTINATION
    ) -> str:
        """Add an event to the open transaction. Gives its id, the key under which it is always sent."""
        return (await self._emit([Event(type, data, stream, destination)]))[0]

    async def emit_many(self, events: Iterable[Event]) -> list[str]:
        """Like `emit`, in one statement."""
        return await self._emit(events)

    def relay(
        self, send: Callable[[Delivery], Awaitable[object]], **options: Unpack[RelayOptions]
    ) -> AsyncRelay:
        """`send` returns once the receiver has accepted the event, and raises otherwise."""
        return AsyncRelay(Pump(self._store, send, options, self._running))

    async def stats(self) -> OutboxStats:
        """It reads an index of the unsent events, so those already sent cost nothing."""
        rows = await self._with_table(lambda table: table.fetch("stats"), read_only=True)
        waiting = [(number, age_ms) for state, number, age_ms in rows if state != "parked"]
        return OutboxStats(
            backlog=sum(number for number, _ in waiting),
            lag_s=max([0, *(int(age_ms) for _, age_ms in waiting)]) / 1000,
            parked=sum(number for state, number, _ in rows if state == "parked"),
        )

    async def events(
        self,
        *,
        state: EventState | None = None,
        destination: str | None = None,
        stream: Any = None,
        after: EventInfo | None = None,
        limit: int = 100,
    ) -> list[EventInfo]:
        """Oldest first. For the next page, give this one's last event as `after`."""
        if state is not None and state not in get_args(EventState):
            raise InvalidRequest(
                f"The state must be one of {', '.join(get_args(EventState))}; got {state!r}."
            )
        if count("limit", limit) > _MAX_PAGE:
            raise InvalidRequest(f"A page holds at most {_MAX_PAGE} events. Continue with after=.")
        wanted = {
            "state": state,
            "destination": None if destination is None else check_label("destination", destination),
            "stream": None if stream is None else check_label("stream", stream),
        }
        params: dict[str, Any] = {name: value for name, value in wanted.items() if value is not None}
        conditions = [f"{name} = :{name}" for name in params]
        if state in ("pending", "held", "parked"):
            conditions.append("expires_at_ms IS NULL")  # which lets the index of unsent events serve

        async def read(table: Table) -> list[EventInfo]:
            start = 0 if after is None else after.sequence
            page = {**params, "start": start, "most": limit, "with_body": 0}
            return [_describe(*row) for row in await table.describe([*conditions, "seq > :start"], page)]

        return await self._with_table(read, read_only=True)

    async def look_up(self, id: str) -> EventInfo | None:
        """None if there is no such event, or it was purged."""
        params = {"event_id": _checked(id), "most": 1, "with_body": 1}
        rows = await self._with_table(
            lambda table: table.describe(["event_id = :event_id"], params), read_only=True
        )
        return _describe(*rows[0]) if rows else None

    async def resend(self, id: str, *, force: bool = False) -> None:
        """Send an event again now, under the same id. Once the receiver may have forgotten it, `force`."""

        async def change(table: Table) -> None:
            seq, _, being_sent, forgotten = await _lock(table, id)
            if being_sent:
                raise InFlight("A relay is sending this event now. Look again in a moment.")
            if forgotten and not force:
                raise UnsafeResend(
                    "The receiver may have had this event and forgotten its id, so it could act on it twice. "
                    "Check with the receiver, then resend with force."
                )
            await table.change("resend", seq=seq, force=int(bool(forgotten)))

        await self._with_table(change)

    async def discard(self, id: str) -> None:
        """Stop trying to send an event, and let its stream go on. An attempt under way may still arrive."""

        async def change(table: Table) -> None:
            seq, state, _, _ = await _lock(table, id)
            if state == "sent":
                raise InvalidRequest("This event has been sent, so it is too late to discard it.")
            await table.change("discard", seq=seq, retention_ms=self._store.settings.retention_ms)
            await table.free_next([seq])

        await self._with_table(change)

    async def purge(self, *, progress: Callable[[int], object] | None = None) -> int:
        """Remove the sent and discarded events whose retention is over. Relays do this as they go."""

        async def some(table: Table) -> int:
            await table.plan()
            return await table.purge(PURGE_BATCH_ROWS)

        total, started_s = 0, time.monotonic()
        while removed := await self._with_table(some):
            total += removed
            if progress:
                progress(total)
            await let_others_write(self._store, started_s)
            started_s = time.monotonic()
        return total


class Outbox(_Operations):
    """`Onceward.outbox`"""

    def relay(self, send: Callable[[Delivery], object], **options: Unpack[RelayOptions]) -> Relay:
        """`send` returns once the receiver has accepted the event, and raises otherwise. Threads call it."""
        return Relay(Pump(self._store, send, options, self._running))

    emit = blocking(AsyncOutbox.emit)
    emit_many = blocking(AsyncOutbox.emit_many)
    stats = blocking(AsyncOutbox.stats)
    events = blocking(AsyncOutbox.events)
    look_up = blocking(AsyncOutbox.look_up)
    resend = blocking(AsyncOutbox.resend)
    discard = blocking(AsyncOutbox.discard)
    purge = blocking(AsyncOutbox.purge)


def _checked(id: object) -> str:
    if not isinstance(id, str) or not id.strip().isprintable():
        raise InvalidRequest("An event's id is text that starts with evt_.")
    return id.strip().lower()


async def _lock(table: Table, id: str) -> tuple[int, str, bool, bool]:
    # Found first, so that MySQL locks the row through the same index as a relay does.
    for (seq,) in await table.fetch("find", event_id=_checked(id)):
        for state, being_sent, forgotten in await table.fetch("lock", seq=seq):
            return seq, state, being_sent, forgotten
    raise UnknownEvent("There is no event with this id. Sent and discarded ones are purged after a while.")


def _describe(seq: int, *columns: Any) -> EventInfo:
    *plain, created_at_ms, due_at_ms, safe_until_ms, body = columns
    times = map(moment, (created_at_ms, due_at_ms, safe_until_ms))
    fields: list[Any] = [*plain, *times, body and bytes(body), seq]
    return EventInfo(*fields)
