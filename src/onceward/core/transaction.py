"""One database transaction, from its claims to its commit, and what the application does inside it.

A handler's own transactions become blocks: savepoints inside this one. A block that ends normally is
"kept", as the handler would have committed it. Nothing is durable before the commit that holds the record.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any, ClassVar

from msgspec import field

from onceward.core.errors import OutcomeUnknown, SetupError
from onceward.core.ports import BASE_SAVEPOINT, Fault, Link, Mode
from onceward.core.records import Claim, Record
from onceward.core.runner import SYNC, Operation
from onceward.core.store import Store
from onceward.core.transient import Transient

CLEANUP_TIMEOUT_S = 2.0

CURRENT: ContextVar[Transaction | None] = ContextVar("onceward_transaction", default=None)
_INNERMOST_BLOCK: ContextVar[Block | None] = ContextVar("onceward_block", default=None)


class Phase(Enum):
    OPEN = auto()
    ANSWERED = auto()  # over, and what follows (a background task, say) is on its own
    ABANDONED = auto()  # over, with work perhaps still running that must commit nothing


class KeyTaken(Exception):
    """The unique constraint refused a record: another attempt completed the key first."""


class Host:
    """A source whose framework opens transactions of its own, which protected work must then join."""

    def open_transaction(self) -> Transaction | None:
        raise NotImplementedError


def current(source: object) -> Transaction | None:
    """The open transaction of this context on the pool or engine `source`."""
    transaction = CURRENT.get()
    while transaction is not None and transaction.store.driver.source is not source:
        transaction = transaction.enclosing
    if transaction is None or transaction.phase is Phase.ANSWERED:
        return source.open_transaction() if isinstance(source, Host) else None
    transaction.require_open()
    transaction.joined = True
    return transaction


def ended_early() -> SetupError:
    return SetupError(
        "The protected work ended Onceward's transaction, which would separate its effect from its key. "
        "Leave COMMIT and ROLLBACK to Onceward: return to commit, raise to roll back."
    )


class Transaction(Transient, weakref=True):
    outermost: ClassVar[bool] = True  # its commit is the real one

    store: Store
    link: Link
    hooks: list[Callable[[], object]]
    other_databases: tuple[object, ...] = ()  # where the route allows commits apart from the key
    enclosing: Transaction | None = field(default_factory=CURRENT.get)
    phase: Phase = Phase.OPEN
    claims: Sequence[Claim] = ()
    fault: Fault | None = None  # what dooms this attempt, even if the handler swallowed it
    final: bool = False  # the handler asked for its refusal to be recorded
    kept: bool = False  # the handler committed something, which may include writes
    joined: bool = False  # the application has asked for this transaction
    commit_sent: bool = False
    claiming_late: bool = False
    blocks: list[Block] = field(default_factory=list)
    _pristine: bool = True  # nothing has run since the claim
    # The first block, ended, if nothing has run since. It is not released, to save a round trip.
    _unreleased: Block | None = None
    _before_claim: Container[str] = ()  # savepoints older than a late claim

    def claim(self, mode: Mode, claims: Sequence[Claim]) -> Operation[list[Record | None]]:
        self.claims = claims
        return self.store.dialect.claim(self.link, mode, claims)

    async def claim_late(self, claim: Claim) -> Record | None:
        """Claim in mid-transaction, because it took the application's own queries to learn the scope."""
        self.claims, self._pristine = (claim,), False
        self._before_claim = frozenset(f"onceward_{number}" for number in range(self.link.savepoints + 1))
        self.claiming_late = True
        try:
            found: list[Record | None] = await self._despite_swallowed_error(
                self.store.dialect.claim, self.link, None, (claim,)
            )
        finally:
            self.claiming_late = False
        return found[0]

    async def roll_back_to(self, savepoint: str) -> None:
        if savepoint != BASE_SAVEPOINT or not self.link.restartable:
            await self.link.execute(f"ROLLBACK TO SAVEPOINT {savepoint}")
        elif not await self.link.restart():  # a copy of the request took the key meanwhile
            self.fault = Fault.CONFLICT
        # That gave up a late claim too.
        if savepoint in self._before_claim and any(
            await self.store.dialect.claim(self.link, None, self.claims)
        ):
            self.fault = Fault.CONFLICT

    def require_open(self) -> None:
        if self.phase is not Phase.OPEN:
            raise SetupError("The protected transaction is over, so this code can no longer use it.")

    def touch(self) -> None:
        """The application is about to use the connection directly."""
        if self.phase is not Phase.OPEN:
            self.require_open()
        self._pristine, self._unreleased = False, None
        if not self.blocks:
            self.kept = True

    def note(self, error: BaseException) -> None:
        if self.store.classify(error) is Fault.CONFLICT:
            self.fault = Fault.CONFLICT

    async def savepoint(self) -> str:
        if self._pristine:
            self._pristine = False
            if not (self.link.restartable or self.link.has_base_savepoint):
                await self.link.execute(f"SAVEPOINT {BASE_SAVEPOINT}")
            return BASE_SAVEPOINT
        self.link.savepoints += 1
        name = f"onceward_{self.link.savepoints}"
        await self._despite_swallowed_error(self.link.execute, f"SAVEPOINT {name}")
        return name

    async def wrote(self) -> bool:
        """Whether the handler kept writes. A block that is still open would have been committed."""
        if not (self.kept or self.blocks):
            return False
        return bool(await self._despite_swallowed_error(self.store.dialect.wrote, self.link))

    async def complete(self, results: Sequence[tuple[Claim, bytes]]) -> None:
        """Write the records and commit."""
        link, dialect = self.link, self.store.dialect
        if link.broken():
            raise ConnectionError("The transaction's connection is gone.")
        link.commit_is_next = outermost = self.outermost
        if outermost and link.conclude:
            await link.conclude()
        if not link.in_transaction() or (outermost and dialect.ended and await dialect.ended(link)):
            raise ended_early()
        unreleased, self._unreleased = self._unreleased, None
        try:
            if not await dialect.record(link, results):
                raise ended_early()
            self.commit_sent = True
            return await self.commit()
        except Exception as error:
            fault = self.store.classify(error)
            if self.commit_sent and outermost and (link.broken() or fault in (None, Fault.LOST)):
                raise self.outcome_unknown() from error
            # At the commit, it may instead be a deferred constraint of the application's.
            if fault is Fault.DUPLICATE and (not self.commit_sent or "onceward_records_pkey" in str(error)):
                raise KeyTaken from None
            if fault is not Fault.ABORTED or unreleased is None:
                raise
        self.commit_sent = False
        await unreleased.undo()
        return await self.complete(results)

    def commit(self) -> Operation[None]:
        return self.link.commit()

    def outcome_unknown(self) -> OutcomeUnknown:
        return OutcomeUnknown(
            "The database did not confirm the commit, so the operation may or may not have taken effect. "
            "Retry under the same key to find out.",
            self.claims[0].key if len(self.claims) == 1 else None,
        )

    async def rollback(self) -> None:
        await self.link.rollback()

    async def _despite_swallowed_error(self, step: Callable[..., Any], *args: Any) -> Any:
        """That an unreleased block had failed shows only with the next statement."""
        unreleased, self._unreleased = self._unreleased, None
        try:
            return await step(*args)
        except Exception as error:
            if unreleased is None or self.store.classify(error) is not Fault.ABORTED:
                raise
        await unreleased.undo()
        return await step(*args)


class Block(Transient, weakref=True):
    """A transaction of the handler's own. `async with` it to get the connection."""

    _transaction: Transaction
    _outer: Block | None = None
    _savepoint: str = BASE_SAVEPOINT
    _kept_before: bool = False
    _hooks_before: int = 0
    _changes_before: int | None = None

    async def __aenter__(self) -> Any:
        transaction = self._transaction
        transaction.require_open()
        link, self._outer = transaction.link, _INNERMOST_BLOCK.get()
        if transaction.blocks and not self._is_inside(transaction.blocks[-1]):
            raise SetupError(
                "Two tasks opened transactions at once inside one protected request, which has one "
                "connection. Run them one after another."
            )
        transaction.blocks.append(self)
        self._kept_before, self._hooks_before = transaction.kept, len(transaction.hooks)
        self._changes_before = link.changes() if link.changes else None
        try:
            self._savepoint = await transaction.savepoint()
        except BaseException:
            transaction.blocks.remove(self)
            raise
        _INNERMOST_BLOCK.set(self)
        return await link.lend() if link.lend else link.connection

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        transaction = self._transaction
        _INNERMOST_BLOCK.set(self._outer)
        transaction.blocks.remove(self)
        if transaction.phase is not Phase.OPEN:
            return None
        if error is not None:
            transaction.note(error)
            return await self._undo_or_spoil()
        changes = transaction.link.changes
        if not transaction.blocks and (changes is None or changes() != self._changes_before):
            transaction.kept = True
        if self._savepoint != BASE_SAVEPOINT:
            return await self._release()
        transaction._unreleased = self
        return None

    def _is_inside(self, other: Block) -> bool:
        # Frameworks run sync dependencies and handlers in unrelated contexts, one after another.
        if self._transaction.store.runner is SYNC:
            return True
        outer = self._outer
        while outer is not None and outer is not other:
            outer = outer._outer
        return outer is other

    async def _release(self) -> None:
        transaction = self._transaction
        try:
            await transaction.link.execute(f"RELEASE SAVEPOINT {self._savepoint}")
        except Exception as error:
            if transaction.store.classify(error) is not Fault.ABORTED:
                raise
            await self.undo()  # as the handler's own COMMIT of a failed transaction would

    async def undo(self) -> None:
        transaction = self._transaction
        transaction.kept = self._kept_before
        del transaction.hooks[self._hooks_before :]
        await transaction.roll_back_to(self._savepoint)

    async def _undo_or_spoil(self) -> None:
        # Writes that could not be undone must never commit, even if the handler goes on.
        transaction = self._transaction
        fault, transaction.fault = transaction.fault, transaction.fault or Fault.LOST
        with suppress(Exception):
            with transaction.store.runner.limit(CLEANUP_TIMEOUT_S):
                await self.undo()
            if transaction.fault is not Fault.CONFLICT:
                transaction.fault = fault


class NestedTransaction(Transaction, kw_only=True):
    """Protected work inside other protected work. Its keys commit with the outer transaction."""

    outermost: ClassVar[bool] = False

    outer: Transaction
    _block: Block | None = None
    _pristine: bool = False

    async def claim(self, mode: Mode, claims: Sequence[Claim]) -> list[Record | None]:
        held = self._held()
        if any(claim.identity in held for claim in claims):
            raise SetupError("This key is already held by the enclosing work. Give the inner one its own.")
        self.claims = claims
        block = Block(self.outer)
        await block.__aenter__()
        self._block = block
        return await self.store.dialect.claim(self.link, None, claims) if claims else []

    def _held(self) -> set[tuple[str, str, str]]:
        outer = self.outer
        above = outer._held() if isinstance(outer, NestedTransaction) else set()
        return above | {claim.identity for claim in outer.claims}

    async def commit(self) -> None:
        self.outer.hooks += self.hooks
        self.hooks = []
        await self._leave(None)

    async def rollback(self) -> None:
        await self._leave(KeyTaken())

    async def _leave(self, error: Exception | None) -> None:
        block, self._block = self._block, None
        if block is not None:
            await block.__aexit__(None, error, None)
