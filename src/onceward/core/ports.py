"""What the rules need from a database: a `Dialect` knows its SQL, a `Driver` hands out `Link`s to it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

from onceward.core.records import Claim, Record
from onceward.core.settings import Isolation

Params = Mapping[str, Any]
Statement = tuple[str, Params]
Rows = Sequence[Sequence[Any]]

BASE_SAVEPOINT = "onceward_0"


class Fault(Enum):
    """What a database error means for the attempt that met it."""

    CONFLICT = auto()  # a serialization failure or a deadlock: run the whole transaction again
    CONTENDED = auto()  # a lock was not granted in time
    LOST = auto()  # the connection, or the server behind it, is no longer usable
    DUPLICATE = auto()  # a unique constraint
    ABORTED = auto()  # an earlier error, which the application swallowed, spoiled the transaction
    NO_SCHEMA = auto()
    FORBIDDEN = auto()  # the application tried to end the transaction itself
    REJECTED = auto()  # any other refusal by the server, which therefore did not commit


class Mode(NamedTuple):
    """How a transaction begins."""

    isolation: Isolation | None = None  # None leaves the connection's own
    claim_timeout_ms: int = 0
    lock_timeout_ms: int = 0
    read_only: bool = False
    # After repeated serialization failures: wait for other protected transactions, and keep them out.
    alone: bool = False
    # BASE_SAVEPOINT will probably be needed. A link that can take it without a round trip does so.
    savepoint: bool = False
    # The key is probably completed, which a dialect may be able to see without beginning at all.
    expects_record: bool = False


class Link(ABC):
    """One checked-out connection. The methods of a sync driver's link block and never suspend.

    SQL names its parameters `:name`. Without `params` it is sent as it stands.
    """

    connection: Any  # what the application's work gets
    revocable = False  # `connection` refuses all use after `release`
    on_lost: Callable[[], None] | None = None  # for a link that itself ends a silent transaction
    autocommits = False  # a statement sent before `begin` stands alone
    can_hold = False  # it has `begin_and_hold`
    restartable = False  # `restart` can stand in for a rollback to BASE_SAVEPOINT, which then is not taken
    deadline_s = math.inf  # on the monotonic clock, while Onceward's own statements run
    cut = False  # the watchdog has shut its socket down
    wanted = False  # other transactions are open or queued, so `release` may keep the connection as a spare
    commit_is_next = False
    has_base_savepoint = False
    savepoints = 0  # how many others were named
    resets: tuple[str, ...] = ()  # statements that undo what the dialect did to the session

    # Methods that few links have. The others' are None, since even an empty call costs every request.
    # The claim is made, and the application may now use this transaction.
    start: Callable[[Any], None] | None = None
    # In place of `connection`, for work or a block that is about to begin.
    lend: Callable[[], Awaitable[Any]] | None = None
    # The work is over: settle what its sessions left open, or raise. `refused=True` says it gave a 4xx.
    conclude: Callable[..., Coroutine[Any, Any, None]] | None = None
    # After the answer's background tasks: an operation that ends what they left open, if anything.
    leftovers: Callable[[], Coroutine[Any, Any, None] | None] | None = None
    # A count that rises with each row written.
    changes: Callable[[], int] | None = None
    # Where a transaction keeps its on-commit hooks. A framework may keep them with its own.
    new_hooks: Callable[[], list[Callable[[], object]]] = list

    @abstractmethod
    async def begin(self, mode: Mode) -> None: ...

    async def begin_and_claim(self, mode: Mode, sql: str, params: Params) -> Rows:
        """Begin, and run a claim that may be repeated and usually gives no rows."""
        await self.begin(mode)
        return await self.fetch(sql, params)

    async def begin_and_hold(self, mode: Mode, sql: str, params: Params) -> bool:
        """Begin, and run a claim of which only one thing matters. True if it gave no rows."""
        raise NotImplementedError

    async def hold(self, sql: str, params: Params) -> bool:
        """The same, in a transaction that has begun."""
        return not await self.fetch(sql, params)

    async def restart(self) -> bool:
        """Undo everything and repeat `begin_and_hold`, never leaving the connection outside a transaction."""
        raise NotImplementedError

    @abstractmethod
    async def fetch(self, sql: str, params: Params | None = None) -> Rows: ...

    @abstractmethod
    async def execute(self, sql: str, params: Params | None = None) -> int:
        """Returns the number of rows changed."""

    async def execute_many(self, sql: str, params: Sequence[Params]) -> None:
        for each in params:
            await self.execute(sql, each)

    async def execute_before_commit(self, sql: str, params: Params) -> None:
        """If `commit_is_next`, a link may send this with the commit, which then raises its errors."""
        await self.execute(sql, params)

    async def before_event(self) -> None:  # noqa: B027
        """The next write is an event, which must roll back with the session that it was meant for."""

    @abstractmethod
    async def commit(self) -> None:
        """Raises OutcomeUnknown if the server did not wait for its synchronous standby."""

    @abstractmethod
    async def rollback(self) -> None: ...

    async def reset(self) -> None:
        """After the transaction. If this fails, the link must be discarded."""
        resets, self.resets = self.resets, ()
        for sql in resets:
            await self.execute(sql)

    @abstractmethod
    async def release(self) -> None:
        """Give the connection back, outside any transaction."""

    @abstractmethod
    async def discard(self) -> None:
        """Close the connection at once, whatever its state, and free its place in the pool."""

    def in_transaction(self) -> bool:
        raise NotImplementedError

    def broken(self) -> bool:
        return False

    def fileno(self) -> int | None:
        """The connection's socket, for the watchdog's thread. It may raise once that is closed."""
        return None


class Dialect(ABC):
    name: ClassVar[str]
    sees_writes = False  # `wrote` asks the server, and does not just assume so
    ping: ClassVar[bytes] = b""  # a message that the server answers before authentication
    # Whether the server has ended the claiming transaction unasked, if it can. Call once, before the commit.
    ended: Callable[[Link], Awaitable[bool]] | None = None

    @abstractmethod
    def queries(self, topic: str) -> Mapping[str, str]:
        """The named statements in `topic`.sql, as this dialect spells them."""

    @abstractmethod
    def classify(self, error: BaseException) -> Fault | None:
        """The meaning of this very error, or None if the database did not raise it."""

    @abstractmethod
    async def claim(self, link: Link, mode: Mode | None, claims: Sequence[Claim]) -> list[Record | None]:
        """Begin, unless `mode` is None, and hold each free key until the transaction ends.

        Gives None for a key now held, and otherwise what stands in its way. It does not wait for a key.
        """

    @abstractmethod
    async def record(self, link: Link, results: Sequence[tuple[Claim, bytes]]) -> bool:
        """Write the records of held keys. False if the transaction that claimed them is gone."""

    @abstractmethod
    async def purge(self, link: Link, most: int) -> int:
        """Delete up to `most` expired records in the open transaction, without waiting for locks."""

    @abstractmethod
    async def prepare_migration(self, link: Link) -> bool:
        """In an open transaction, keep other migrators out. Says whether the migrations table exists."""

    def respell(self, migration: str) -> str | None:
        """One statement of a migration as this server takes it, or None to leave it out."""
        return migration

    async def seed(self, link: Link) -> None:  # noqa: B027
        """After the migrations, add what their SQL could not make."""

    async def finish_migration(self, link: Link) -> None:  # noqa: B027
        """Let other migrators in, where the end of the transaction does not."""

    async def confirm(self, link: Link) -> None:  # noqa: B027
        """Outside a transaction, wait until the synchronous standby has all that this server shows."""

    async def wrote(self, link: Link) -> bool:
        """False only if the open transaction has surely changed none of the application's rows."""
        return True


class Driver(ABC):
    """A source of connections."""

    dialect: Dialect
    source: object  # the pool or engine, by which a handler's own checkouts find their transaction
    writers: int  # how many transactions can be open at once
    readers: int | None = None  # how many read-only ones beside them; None if they share the writers' places

    @abstractmethod
    async def connect(self, *, read_only: bool = False) -> Link:
        """Raises Unavailable if no connection can be had."""

    def give_back_spares(self) -> None:  # noqa: B027
        """No transaction is open or queued, so nobody may come for them."""

    async def close(self) -> None:  # noqa: B027
        """Close what the driver opened itself."""
