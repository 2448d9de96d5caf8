"""Transactions on Django's connections. Inside one, Django behaves as it does inside `atomic()`.

Onceward's statements go to the driver's connection directly, so stored bodies stay out of Django's query log.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from django.db import Error, InterfaceError

from onceward.core.errors import SetupError
from onceward.core.ports import BASE_SAVEPOINT, Link, Mode, Params, Rows
from onceward.db.drivers.django.statements import Kind, kind_of
from onceward.db.drivers.django.vendors import Vendor, vendor_for

Hook = Callable[[], object]

_SAVEPOINT, _RELEASE, _ROLLBACK_TO = "SAVEPOINT ", "RELEASE SAVEPOINT ", "ROLLBACK TO SAVEPOINT "
_STATEMENT = "onceward_statement"


class Write:
    """Stands for a write among Django's on-commit hooks, which a savepoint's rollback drops with it."""

    def __init__(self, *, durable: bool) -> None:
        self.durable = durable
        self.certain = False

    def __call__(self) -> None:
        pass


class _Hooks(list[Hook]):
    """Leaves hooks with Django until the commit, in order with Django's own and under its savepoints."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def append(self, hook: Hook) -> None:
        self._wrapper.on_commit(hook, robust=True)


class DjangoLink(Link):
    """A transaction of its own, on this thread's connection."""

    revocable = True  # the connection is the thread's, and was never ours to withhold
    autocommits = True

    def __init__(self, wrapper: Any, other_databases: Collection[str] = ()) -> None:
        self.connection = wrapper
        self.other_databases = other_databases
        self.refusal: SetupError | None = None  # why the work must not commit, even if it caught this
        self.untouched = False  # the view has run no statement yet
        self.in_view = False
        self.mimics_autocommit = False  # unprotected, the view would not be in a transaction
        self.forgivable = False  # the last statement failed outside any block, and has been undone alone
        self.marked = False  # _STATEMENT is the newest savepoint
        self._raw = wrapper.connection
        self._vendor: Vendor = vendor_for(wrapper)
        self.can_hold = self.autocommits and self._vendor.pipelines
        self._hooks = _Hooks(wrapper)
        self._first_hook = len(wrapper.run_on_commit)
        self._hooks_at: dict[str, int] = {}  # by savepoint
        self._depth = len(wrapper.savepoint_ids)
        self._open = False

    def outside_blocks(self) -> bool:
        return len(self.connection.savepoint_ids) == self._depth

    def new_hooks(self) -> list[Hook]:
        return self._hooks

    def pending(self) -> list[Hook]:
        """The hooks and `Write`s of this transaction that no rollback has dropped."""
        return [entry[1] for entry in self.connection.run_on_commit[self._first_hook :]]

    def writes(self) -> list[Write]:
        return [each for each in self.pending() if isinstance(each, Write)]

    def may_have_written(self, *, server_knows: bool) -> bool:
        # PostgreSQL will be asked, and so also knows of writes inside a function.
        return server_knows or any(write.certain for write in self.writes())

    def note_write(self, *, certain: bool) -> None:
        if not self.in_view:
            return
        wrapper = self.connection
        entries, savepoints = wrapper.run_on_commit, set(wrapper.savepoint_ids)
        # One entry serves a run of writes that would all roll back together.
        is_new = len(entries) <= max(self._hooks_at.values(), default=self._first_hook)
        if is_new or not isinstance(entries[-1][1], Write) or entries[-1][0] != savepoints:
            write = Write(durable=any(block.durable for block in wrapper.atomic_blocks))
            entries.append((savepoints, write, False))
        entries[-1][1].certain |= certain

    def failed(self) -> bool:
        """Whether an error that the work caught, or `set_rollback`, has spoilt the transaction."""
        return bool(self.connection.needs_rollback) or (not self.broken() and self._vendor.failed())

    def mark_statement(self) -> None:
        """Before a write that may have to be undone alone. Only PostgreSQL needs a savepoint for that."""
        if self.connection.vendor == "postgresql":
            self._run(f"{_RELEASE}{_STATEMENT};" * self.marked + _SAVEPOINT + _STATEMENT, None)
            self.marked = True

    def undo_statement(self) -> None:
        if self.marked:
            self._run(_ROLLBACK_TO + _STATEMENT, None)
            self.marked = True
        self.forgivable = True

    def forgive(self) -> None:
        """Django marks the transaction for rollback after the guard has undone the statement."""
        if self.forgivable:
            self.forgivable = self.connection.needs_rollback = False

    def _enter(self) -> None:
        wrapper = self.connection
        wrapper.autocommit, wrapper.in_atomic_block = False, True
        wrapper.commit_on_exit, wrapper.needs_rollback = True, False
        self._open = True

    def _leave(self) -> None:
        wrapper = self.connection
        wrapper.autocommit, wrapper.in_atomic_block, wrapper.needs_rollback = True, False, False
        wrapper.run_on_commit = []
        if wrapper.closed_in_transaction:
            wrapper.connection = None
        self._open = False

    async def begin(self, mode: Mode) -> None:
        self._enter()
        with self.connection.wrap_database_errors:
            self._vendor.begin(mode)

    async def begin_and_hold(self, mode: Mode, sql: str, params: Params) -> bool:
        self._enter()
        with self.connection.wrap_database_errors:
            held = self._vendor.begin_and_hold(mode, sql, params)
        self.has_base_savepoint = held and mode.savepoint  # a second try would come after the savepoint
        return held

    async def execute_before_commit(self, sql: str, params: Params) -> None:
        if not (self.commit_is_next and self.can_hold and self._vendor.defer(sql, params)):
            await self.execute(sql, params)

    def _run(self, sql: str, params: Params | None) -> tuple[Rows, int]:
        self._require_connection()
        self.untouched = self.marked = False
        with self.connection.wrap_database_errors:
            rows, changed = self._vendor.run(sql, params)
        if self.in_view and (rows or changed) and kind_of(sql) is Kind.WRITE:  # an outbox row, say
            self.note_write(certain=True)
        return rows, changed

    def _require_connection(self) -> None:
        if self._closed_by_django():  # and so perhaps back in its pool, and another thread's
            raise InterfaceError("The connection was closed inside the transaction.")

    async def fetch(self, sql: str, params: Params | None = None) -> Rows:
        return self._run(sql, params)[0]

    async def execute(self, sql: str, params: Params | None = None) -> int:
        changed = self._run(sql, params)[1]
        wrapper = self.connection
        if sql.startswith(_SAVEPOINT):
            self._hooks_at[sql.removeprefix(_SAVEPOINT)] = len(wrapper.run_on_commit)
        elif sql.startswith(_RELEASE):
            self._hooks_at.pop(sql.removeprefix(_RELEASE), None)
        elif sql.startswith(_ROLLBACK_TO):
            self.forgivable = False
            kept = self._hooks_at.get(sql.removeprefix(_ROLLBACK_TO), self._first_hook)
            del wrapper.run_on_commit[kept:]
            wrapper.needs_rollback = False
        return changed

    async def undo(self) -> None:
        """Drop all that the work did, and keep the key."""
        await self.execute(_ROLLBACK_TO + BASE_SAVEPOINT)

    async def recover(self) -> None:
        """After an error that the view caught. Unprotected, what came before it has committed."""
        self.forgive()
        if not self.failed():
            return
        if self.mimics_autocommit and self.pending():
            self.refusal = swallowed_error()
            raise self.refusal
        await self.undo()

    def _require_sound(self) -> None:
        if self.refusal:
            raise self.refusal
        if self.connection.needs_rollback:
            raise swallowed_error()

    async def conclude(self, *, refused: bool = False) -> None:
        self._require_sound()

    async def commit(self) -> None:
        hooks = [hook for hook in self.pending() if not isinstance(hook, Write)]
        self._require_connection()
        with self.connection.wrap_database_errors:
            self._vendor.commit()
        self._leave()
        self._hooks.extend(hooks)

    async def rollback(self) -> None:
        if self.in_transaction():
            self._run("ROLLBACK", None)
        self._leave()

    async def release(self) -> None:
        try:
            with self.connection.wrap_database_errors:
                self._vendor.restore()
        except Error:
            await self.discard()

    async def discard(self) -> None:
        if self.connection.vendor == "sqlite":  # Django never closes a database in memory
            with suppress(Error):
                await self.rollback()
        self._leave()
        with suppress(Error):
            self.connection.close()

    def in_transaction(self) -> bool:
        return self._open and not self.broken() and self._vendor.in_transaction()

    def _closed_by_django(self) -> bool:
        return self.connection.connection is not self._raw or self.connection.closed_in_transaction

    def broken(self) -> bool:
        return self._closed_by_django() or self._vendor.broken()

    def fileno(self) -> int | None:
        return None if self._closed_by_django() else self._vendor.fileno()


class TestCaseLink(DjangoLink):
    """Under `TestCase` nothing really commits, so a savepoint plays the transaction's part."""

    autocommits = False
    needs_this_thread = True  # no other connection sees the test's rows

    def may_have_written(self, *, server_knows: bool) -> bool:
        return any(write.certain for write in self.writes())  # the server would count the test's own

    async def begin(self, mode: Mode) -> None:
        self.connection.validate_no_broken_transaction()
        self.connection.savepoint_state += 1
        self._name = f"onceward_test_{self.connection.savepoint_state}"
        self._first_hook = len(self.connection.run_on_commit)
        # A purge's settings would last until the test ends.
        self._housekeeping = not (mode.claim_timeout_ms or mode.lock_timeout_ms)
        await self.execute(_SAVEPOINT + self._name)
        self._open = True

    async def begin_and_claim(self, mode: Mode, sql: str, params: Params) -> Rows:
        await self.begin(mode)
        return await self.fetch(sql, {**params, "claim_timeout_ms": None})

    async def commit(self) -> None:
        if self._housekeeping:
            return await self.rollback()
        await self.execute(_RELEASE + self._name)
        self._open = False
        entries = self.connection.run_on_commit  # which stay for captureOnCommitCallbacks
        entries[self._first_hook :] = [e for e in entries[self._first_hook :] if not isinstance(e[1], Write)]
        return None

    async def rollback(self) -> None:
        if self._open:
            self._open = False
            await self.execute(_ROLLBACK_TO + self._name)
            await self.execute(_RELEASE + self._name)

    async def discard(self) -> None:
        with suppress(Error):
            await self.rollback()
            await self.reset()


class GuestLink(DjangoLink):
    """Inside the application's own `atomic()`, which Django will commit."""

    autocommits = False

    def __init__(self, wrapper: Any, other_databases: Collection[str]) -> None:
        super().__init__(wrapper, other_databases)
        self._open = True

    @property
    def savepoints(self) -> int:
        return int(self.connection.savepoint_state)

    @savepoints.setter
    def savepoints(self, count: int) -> None:
        self.connection.savepoint_state = count

    async def execute(self, sql: str, params: Params | None = None) -> int:
        if not sql.startswith((_ROLLBACK_TO, "SET ")):  # those two clean up
            self._require_sound()
        changed = await super().execute(sql, params)
        if sql.startswith(_SAVEPOINT) and self.connection.vendor == "postgresql":
            # Work that joins must find the mark by which it later knows that its transaction still stands.
            await self.fetch("SELECT set_config('onceward.claim', 'guest', true)")
        if sql.startswith((_RELEASE, _ROLLBACK_TO)) and self.resets:
            await self.reset()  # the last chance to; from here the record's own row holds the key
        return changed


def swallowed_error() -> SetupError:
    return SetupError(
        "The protected code caught a database error and went on, but Django had marked the transaction for "
        "rollback, so nothing was committed. Put the statement that may fail in transaction.atomic()."
    )
