"""`Onceward` and `AsyncOnceward`: the public face of the operations, each of which is written once."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, ClassVar, Self, Unpack

from onceward.core import batch, protocol
from onceward.core.attempts import Attempts
from onceward.core.batch import MAX_BATCH_ITEMS, BatchWork, Item, Result
from onceward.core.batcher import Gatherer
from onceward.core.errors import SetupError
from onceward.core.keys import check_key, check_name
from onceward.core.records import Claim, KeyInfo, Outcome
from onceward.core.runner import ASYNC, SYNC, BlockingContext, Runner, blocking, run_sync
from onceward.core.settings import Duration, Options, Settings, count, milliseconds, seconds
from onceward.core.signals import COUNTERS
from onceward.core.store import Store
from onceward.core.tokens import Preconditions, check_secrets
from onceward.core.transaction import Block, Transaction, current
from onceward.db import keys, upkeep
from onceward.db.choose import driver_for
from onceward.db.migrate import LIBRARY, Migrations, pending_statements
from onceward.db.secrets import StoredSecrets
from onceward.hops import unfinished as reconciling
from onceward.hops.completer import Completer, complete
from onceward.hops.gauges import read_gauges
from onceward.hops.inbox import AsyncConsumer, Consumer
from onceward.hops.operations import AsyncOperation, Definition, Operation
from onceward.hops.outbox import AsyncOutbox, Outbox
from onceward.hops.steps import AsyncSteps, Steps
from onceward.hops.unfinished import Unfinished, Verdict


class _Operations:
    _runner: ClassVar[Runner]

    def __init__(self, db: Any, **options: Unpack[Options]) -> None:
        """`db` is a URL, a SQLAlchemy engine, or an asyncpg or psycopg pool. Nothing connects yet."""
        settings = Settings.of(**options)
        secret = options.get("secret")
        self._given_secrets = None if secret is None else Preconditions(check_secrets(secret))
        self._store = Store(
            driver_for(db, settings, asynchronous=self._runner is ASYNC), settings, self._runner
        )
        self._stored_secrets = StoredSecrets(self._store)
        self._definitions: dict[str, Definition] = {}

    @property
    def dialect(self) -> str:
        """One of "sqlite", "postgres" and "mysql"."""
        return self._store.dialect.name

    @property
    def counts(self) -> dict[str, int]:
        """How often each thing has happened in this process: runs, replays, mismatches and so on."""
        return {name: self._store.counts[name] for name in COUNTERS}

    def migration_sql(self, *more: Migrations) -> str:
        """What `migrate` would run on an empty database."""
        return "".join(f"{sql};\n\n" for sql in pending_statements(self._store.dialect, [LIBRARY, *more]))

    def on_commit(self, hook: Callable[[], object]) -> None:
        """Call `hook` after the protected transaction really commits. Never on a replay or a rollback."""
        self._current().hooks.append(hook)

    def mark_final(self) -> None:
        """Record the 4xx that this request is about to give, so that retries get it too."""
        self._current().final = True

    def _current(self) -> Transaction:
        transaction = current(self._store.driver.source)
        if transaction is None:
            raise SetupError(
                "This code is not inside a protected route or once.run(), so it has no transaction to join. "
                "Protect the route, or use once.atomic()."
            )
        return transaction

    async def _run(
        self,
        work: Callable[[Any], Any],
        scope: Any,
        operation: str,
        key: Any,
        payload: Any,
        retention: Duration | None,
        wait: Duration | None,
    ) -> Outcome[Any]:
        store = self._store
        item = Item(scope=scope, operation=operation, key=key, payload=payload, retention=retention)
        claim = batch.claim_for(store, item)
        wait_s = store.settings.wait_s if wait is None else seconds("wait", wait, least_s=0)
        attempts = Attempts(store, self._runner, check_name("scope", scope), store.mode)
        return await protocol.run(attempts, partial(self._runner.call, work), claim, wait_s)

    async def _atomic(self, work: Callable[[Any], Any], read_only: bool, scope: Any) -> Any:
        store = self._store
        mode = store.mode._replace(isolation="repeatable-read", read_only=True) if read_only else store.mode
        attempts = Attempts(store, self._runner, "" if scope is None else check_name("scope", scope), mode)
        return (await protocol.run(attempts, partial(self._runner.call, work), None, 0)).value

    def _gatherer(self, work: BatchWork, max_items: int, timeout: Duration) -> Gatherer:
        most = min(count("max_items", max_items), MAX_BATCH_ITEMS)
        return Gatherer(self._store, self._runner, work, most, seconds("timeout", timeout))


class AsyncBatcher:
    """Made by `AsyncOnceward.batcher`."""

    def __init__(self, gatherer: Gatherer) -> None:
        self._gatherer = gatherer

    async def run(self, item: Item) -> Outcome[Any]:
        """Like `once.run`, in one commit with whatever other items are waiting."""
        return await self._gatherer.submit(item)


class Batcher:
    """Made by `Onceward.batcher`."""

    def __init__(self, gatherer: Gatherer) -> None:
        self._gatherer = gatherer

    run = blocking(AsyncBatcher.run)


class AsyncOnceward(_Operations):
    """Idempotency keys and preconditions on an async database."""

    _runner = ASYNC

    async def run[T](
        self,
        work: Callable[[Any], Awaitable[T]],
        *,
        scope: Any,
        operation: str,
        key: Any,
        payload: Any = None,
        retention: Duration | None = None,
        wait: Duration | None = None,
    ) -> Outcome[T]:
        """Commit `work(conn)` and the key's record together, or give the result recorded before."""
        return await self._run(work, scope, operation, key, payload, retention, wait)

    async def run_batch(self, work: BatchWork, items: Sequence[Item]) -> list[Result]:
        """One commit for many keys; an outcome or an error for each item.

        `work(conn, items)` gets the items that are due, and returns one result for each. An exception
        in that list refuses its item, for which it must have written nothing, and leaves the key free.
        """
        return await batch.run_batch(self._store, self._runner, work, list(items))

    def batcher(self, work: BatchWork, *, max_items: int = 256, timeout: Duration = 30) -> AsyncBatcher:
        """Gathers the items of concurrent callers into batches for `work`, as `run_batch` takes it."""
        return AsyncBatcher(self._gatherer(work, max_items, timeout))

    def consumer(
        self, name: str, *, retention: Duration, batch: bool = False
    ) -> Callable[[Callable[[Any, Any], Any]], AsyncConsumer]:
        """Decorates `handler(conn, message)`, or with `batch`, `handler(conn, messages)`.

        `name` is part of each record, and `retention` must outlast the broker's latest redelivery.
        """
        return lambda handler: AsyncConsumer(self._store, handler, name, retention, batch)

    @cached_property
    def outbox(self) -> AsyncOutbox:
        """Events that commit with their effect, and the relays that send them."""
        return AsyncOutbox(self._store)

    async def atomic[T](
        self, work: Callable[[Any], Awaitable[T]], *, read_only: bool = False, scope: Any = None
    ) -> T:
        """A transaction with the retries and errors of `run`, and no key. `read_only` reads one snapshot."""
        value: T = await self._atomic(work, read_only, scope)
        return value

    def transaction(self) -> AbstractAsyncContextManager[Any]:
        """The protected request's connection. An error that leaves the block undoes the block's writes."""
        return Block(self._current())

    async def look_up(self, *, scope: Any, operation: str, key: Any) -> KeyInfo | None:
        """None does not prove that nothing happened: the record may have expired, or be on its way."""
        claim = Claim(check_name("scope", scope), check_name("operation", operation), check_key(key), b"", 0)
        return await protocol.look_up(self._store, claim)

    def steps[T](
        self, name: str, *, lease: Duration = 30, retention: Duration | None = None, max_runs: int = 20
    ) -> Callable[[Callable[[AsyncSteps, Any], Awaitable[T]]], AsyncOperation[T]]:
        """Decorates `function(op, payload)`, which calls someone else. `lease` must outlast any one step."""
        definition = Definition(self._store, name, lease, retention, max_runs)
        return lambda function: AsyncOperation(definition.register(function, self._definitions))

    async def complete(self, *, limit: int = 100) -> int:
        """Resume abandoned operations, up to `limit` for each steps function. Gives how many finished."""
        return await complete(self._store, self._definitions, limit)

    def completer(self, *, interval: Duration = 1, workers: int = 4) -> AbstractAsyncContextManager[None]:
        """Keeps calling `complete` in the background, while its block lasts."""
        return Completer(self._store, self._definitions, interval, workers)

    async def unfinished(
        self,
        *,
        parked: bool = False,
        scope: Any = None,
        operation: str | None = None,
        key: Any = None,
        after: Unfinished | None = None,
        limit: int = 100,
    ) -> list[Unfinished]:
        """Steps and external routes that have no result yet, or only the parked ones, in order of key."""
        return await reconciling.unfinished(self._store, parked, scope, operation, key, after, limit)

    async def resolve(self, parked: Unfinished, verdict: Verdict, value: Any = None) -> None:
        """Say that its call was "done", giving `value`, or "not-done"; or "resume" it, or "close" it."""
        await reconciling.resolve(self._store, parked, verdict, value)

    async def preconditions(self) -> Preconditions:
        """Makes and checks tokens and ETags. Ask each time, so that a rotation is noticed; it is cached."""
        return self._given_secrets or await self._stored_secrets.preconditions()

    async def rotate_secret(self, *, grace: Duration = timedelta(days=7)) -> None:
        """Replace the stored secret. Tokens made with the old one hold for `grace` longer."""
        if self._given_secrets:
            raise SetupError("This secret was given, not stored. Rotate it by passing secret=[new, old].")
        await self._stored_secrets.rotate(milliseconds("grace", grace))

    async def migrate(self, *more: Migrations) -> None:
        """Make or upgrade Onceward's tables, and those of `more`. Many processes may do so at once."""
        await upkeep.migrate(self._store, [LIBRARY, *more])

    async def purge(self, *, progress: Callable[[int], object] | None = None) -> int:
        """Remove every expired record now, in small batches. Writes do this as they go."""
        return await upkeep.purge(self._store, progress)

    def list_keys(self, **search: Unpack[keys.Search]) -> AsyncIterator[keys.StoredKey]:
        """The records that match `scope`, `operation`, `key` and `state`, read a slice at a time.

        `values=True` also reads their answers. `progress` gets the number of records read so far.
        """
        return aiter(keys.KeyScan(self._store, search))

    async def erase(self, *, scope: Any, operation: str, key: Any) -> bool:
        """Remove a key's stored answer, if it has one. Until it expires, a repeat raises ResultErased."""
        return await keys.erase(self._store, scope, operation, key)

    async def erase_scope(self, scope: Any, *, progress: Callable[[int], object] | None = None) -> int:
        """`erase` for each of a scope's completed keys, in small batches. Returns how many answers went."""
        return await keys.erase_scope(self._store, scope, progress)

    async def gauges(self) -> dict[str, float]:
        """Parked work, and the lag of the outbox and of purging, for the whole database."""
        return await read_gauges(self._store)

    async def close(self) -> None:
        """Close the connections opened for a URL. A pool or an engine stays its owner's to close."""
        await self._store.driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *raised: object) -> None:
        await self.close()


class Onceward(_Operations):
    """Idempotency keys and preconditions on a sync database. Threads may share it."""

    _runner = SYNC

    def run[T](
        self,
        work: Callable[[Any], T],
        *,
        scope: Any,
        operation: str,
        key: Any,
        payload: Any = None,
        retention: Duration | None = None,
        wait: Duration | None = None,
    ) -> Outcome[T]:
        """Commit `work(conn)` and the key's record together, or give the result recorded before."""
        return run_sync(self._run(work, scope, operation, key, payload, retention, wait))

    def batcher(self, work: BatchWork, *, max_items: int = 256, timeout: Duration = 30) -> Batcher:
        """Gathers the items of concurrent threads into batches for `work`, as `run_batch` takes it."""
        return Batcher(self._gatherer(work, max_items, timeout))

    def consumer(
        self, name: str, *, retention: Duration, batch: bool = False
    ) -> Callable[[Callable[[Any, Any], Any]], Consumer]:
        """Decorates `handler(conn, message)`, or with `batch`, `handler(conn, messages)`.

        `name` is part of each record, and `retention` must outlast the broker's latest redelivery.
        """
        return lambda handler: Consumer(self._store, handler, name, retention, batch)

    @cached_property
    def outbox(self) -> Outbox:
        """Events that commit with their effect, and the relays that send them."""
        return Outbox(self._store)

    def atomic[T](self, work: Callable[[Any], T], *, read_only: bool = False, scope: Any = None) -> T:
        """A transaction with the retries and errors of `run`, and no key. `read_only` reads one snapshot."""
        value: T = run_sync(self._atomic(work, read_only, scope))
        return value

    def transaction(self) -> AbstractContextManager[Any]:
        """The protected request's connection. An error that leaves the block undoes the block's writes."""
        return BlockingContext(Block(self._current()))

    def list_keys(self, **search: Unpack[keys.Search]) -> Iterator[keys.StoredKey]:
        """The records that match `scope`, `operation`, `key` and `state`, read a slice at a time.

        `values=True` also reads their answers. `progress` gets the number of records read so far.
        """
        return iter(keys.KeyScan(self._store, search))

    def steps[T](
        self, name: str, *, lease: Duration = 30, retention: Duration | None = None, max_runs: int = 20
    ) -> Callable[[Callable[[Steps, Any], T]], Operation[T]]:
        """Decorates `function(op, payload)`, which calls someone else. `lease` must outlast any one step."""
        definition = Definition(self._store, name, lease, retention, max_runs)
        return lambda function: Operation(definition.register(function, self._definitions))

    def completer(self, *, interval: Duration = 1, workers: int = 4) -> AbstractContextManager[None]:
        """Keeps calling `complete` in background threads, while its block lasts."""
        return BlockingContext(Completer(self._store, self._definitions, interval, workers))

    complete = blocking(AsyncOnceward.complete)
    unfinished = blocking(AsyncOnceward.unfinished)
    resolve = blocking(AsyncOnceward.resolve)
    run_batch = blocking(AsyncOnceward.run_batch)
    look_up = blocking(AsyncOnceward.look_up)
    preconditions = blocking(AsyncOnceward.preconditions)
    rotate_secret = blocking(AsyncOnceward.rotate_secret)
    migrate = blocking(AsyncOnceward.migrate)
    purge = blocking(AsyncOnceward.purge)
    erase = blocking(AsyncOnceward.erase)
    erase_scope = blocking(AsyncOnceward.erase_scope)
    gauges = blocking(AsyncOnceward.gauges)
    close = blocking(AsyncOnceward.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()
