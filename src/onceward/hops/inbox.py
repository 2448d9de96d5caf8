"""Consumers: a message's id is a key, recorded for each consumer in the transaction of its effect."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from onceward.core import batch, protocol
from onceward.core.attempts import Attempts
from onceward.core.batch import BatchWork, Item, Result, one_each
from onceward.core.batcher import Gatherer
from onceward.core.errors import (
    InvalidKey,
    InvalidRequest,
    KeyReused,
    OncewardError,
    ResultErased,
    SetupError,
)
from onceward.core.fingerprint import fingerprint_payload, fingerprint_request
from onceward.core.keys import check_key, check_name
from onceward.core.records import Outcome
from onceward.core.runner import SYNC, blocking, run_sync
from onceward.core.settings import Duration, seconds
from onceward.core.store import Store

DEFAULT_SCOPE = "messages"

_GATHERED_MESSAGES = 500
_GATHER_TIMEOUT_S = 60


class Message(msgspec.Struct, frozen=True):
    """`scope` says whose ids these are, where producers' could clash. `context` is for the handler alone."""

    id: Any
    payload: Any
    scope: Any = DEFAULT_SCOPE
    context: Any = None

    def __repr__(self) -> str:
        return "<Message>"


class InvalidMessage(OncewardError):
    """No redelivery can succeed. Reject the message, so that it reaches the dead-letter queue."""

    status, code, title = 400, "invalid-message", "Invalid message"


_VERDICTS = (KeyReused, ResultErased)


class _Passed(Exception):
    """Carries a handler's own error past the code that would take it for a verdict on the message's id."""


class _Operations:
    def __init__(
        self, store: Store, handler: Callable[[Any, Any], Any], name: str, retention: Duration, batched: bool
    ) -> None:
        self._store, self._handler, self._batched = store, handler, batched
        self.name, self._retention_s = check_name("operation", name), seconds("retention", retention)
        self._work: BatchWork = self._handle_due
        if store.runner is SYNC:
            self._work = lambda connection, items: run_sync(self._handle_due(connection, items))
        self._gatherer = Gatherer(store, store.runner, self._work, _GATHERED_MESSAGES, _GATHER_TIMEOUT_S)

    def _item(self, message: Message) -> Item:
        if not isinstance(message, Message):
            raise SetupError(f"A consumer takes Message(id, payload); got {type(message).__name__}.")
        payload = message.payload
        if type(payload) is bytes:  # a producer that sends JSON again may order or space it otherwise
            payload = fingerprint_request("", "", b"", "application/json", payload)
        return Item(
            scope=message.scope,
            operation=self.name,
            key=_key_of(message.id),
            payload=fingerprint_payload(payload),
            context=message,
            retention=self._retention_s,
        )

    async def _handle_due(self, connection: Any, items: list[Item]) -> Any:
        messages = [item.context for item in items]
        if not self._batched:
            return [await self._call(connection, message) for message in messages]
        results = await self._call(connection, messages)
        if results is None:
            return [None] * len(messages)
        return [
            _Passed(each) if isinstance(each, _VERDICTS) else each for each in one_each(results, len(items))
        ]

    async def _call(self, connection: Any, given: object) -> Any:
        try:
            return await self._store.runner.call(self._handler, connection, given)
        except _VERDICTS as error:
            raise _Passed(error) from error

    async def _alone(self, item: Item) -> Outcome[Any]:
        store = self._store
        claim = batch.claim_for(store, item)
        attempts = Attempts(store, store.runner, check_name("scope", item.scope), store.mode)
        work = partial(self._call, given=item.context)
        return await protocol.run(attempts, work, claim, store.settings.wait_s)


class AsyncConsumer(_Operations):
    """Made by `AsyncOnceward.consumer`."""

    async def handle(self, message: Message) -> Outcome[Any]:
        """Acknowledge the message when this returns, and never before. A duplicate is `replayed`."""
        item = self._item(message)
        try:
            return await (self._gatherer.submit(item) if self._batched else self._alone(item))
        except (*_VERDICTS, _Passed) as error:
            result = _for_messages(error)
        if isinstance(result, Exception):
            raise result
        return result

    async def handle_batch(self, messages: Sequence[Message]) -> list[Result]:
        """One commit. Acknowledge each message whose result is an `Outcome`; the others' is an error."""
        entries: list[Item | Exception] = []
        for message in messages:
            try:
                entries.append(self._item(message))
            except (InvalidMessage, InvalidRequest) as error:
                entries.append(error)
        items = [entry for entry in entries if isinstance(entry, Item)]
        results = map(
            _for_messages, await batch.run_batch(self._store, self._store.runner, self._work, items)
        )
        return [next(results) if isinstance(entry, Item) else entry for entry in entries]


class Consumer(_Operations):
    """Made by `Onceward.consumer`. Threads may share it."""

    handle = blocking(AsyncConsumer.handle)
    handle_batch = blocking(AsyncConsumer.handle_batch)


def _key_of(id: Any) -> str:
    try:
        id = id.decode() if isinstance(id, bytes) else id
        if id is None or (isinstance(id, str) and not id.strip()):
            raise InvalidMessage(
                "The message has no id, so a redelivery could not be told from a new message. "
                "Its producer must give each message an id, and keep it on every attempt."
            )
        return check_key(id)
    except InvalidKey, UnicodeError:
        raise InvalidMessage(
            "The message's id must be 1 to 255 printable characters, an integer or a UUID."
        ) from None


def _for_messages(result: Result) -> Result:
    if isinstance(result, _Passed):
        own: Exception = result.args[0]
        return own
    if isinstance(result, ResultErased):
        return Outcome(None, replayed=True)
    if isinstance(result, KeyReused):
        return InvalidMessage(
            "This consumer has already handled a message with this id and another payload. "
            "Its producer must give each message an id of its own."
        )
    return result
