"""What a steps function gets as `op`. A recorded step gives its result again, and the others run.

A call is stored as open before it is sent, so a later attempt knows which one may have arrived, and until
when the provider will recognise its key. Its result is stored by the next write, which saves a commit.
"""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from onceward.core import codec
from onceward.core.errors import OncewardError, ResultNotStorable, SetupError
from onceward.core.runner import run_sync
from onceward.core.settings import Duration, milliseconds
from onceward.hops.lease_rows import Reason, journal_entry, provider_key, read_journal
from onceward.hops.leases import Fenced, Holder, refuse_transaction

Errors = type[Exception] | tuple[type[Exception], ...]

MAX_STEPS = 1000
KEY_LIFETIME = timedelta(hours=24)
_MAX_NAME_CHARACTERS = 128


class MustPark(Exception):
    def __init__(self, reason: Reason) -> None:
        self.reason: Reason = reason


class Progress:
    """One attempt's way through the steps. The first step that raises ends it."""

    def __init__(self, holder: Holder) -> None:
        self._holder, self._lease = holder, holder.lease
        self._store = holder.leases.store
        self.identity = holder.lease.claim.identity
        self._recorded = read_journal(holder.lease.journal)
        self._names: set[str] = set()
        self._running: str | None = None
        self._over = False
        self.failure: BaseException | None = None
        self.unrepeatable = False  # the open call, if any, must not be sent again

    async def step(self, name: str, run: Callable[[], Awaitable[bytes]], *, is_call: bool) -> Any:
        self._admit(name)
        position = len(self._names)
        self._names.add(name)
        self._running = name
        try:
            if position < len(self._recorded):
                expected, result = self._recorded[position]
                if expected != name:
                    raise MustPark("steps-changed")
            elif self._lease.open_call not in (None, name if is_call else None):
                raise MustPark("steps-changed")
            else:
                result = await run()
        except BaseException as error:
            self.failure = error
            raise
        finally:
            self._running = None
        return codec.decode(result)

    def _admit(self, name: str) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME_CHARACTERS or not name.isprintable():
            raise SetupError(f"A step's name must be 1 to {_MAX_NAME_CHARACTERS} printable characters.")
        if self._over:
            raise SetupError(f"Step {name!r} came after its operation's function had ended.")
        if self.failure is not None:
            raise SetupError(
                f"Step {name!r} follows a step that raised, which is not recorded and so might not recur. "
                "To act on a refusal, catch it inside that step's own function and return a value."
            ) from self.failure
        if self._running is not None:
            raise SetupError(f"Step {name!r} began during {self._running!r}. Run steps one after another.")
        if name in self._names:
            raise SetupError(f"Two steps are named {name!r}. In a loop, put the item's id in the name.")
        if len(self._names) >= MAX_STEPS:
            raise SetupError(f"An operation has at most {MAX_STEPS} steps. Divide it.")
        refuse_transaction(self._store, "A step")

    async def atomic(self, name: str, work: Callable[[Any], Any]) -> bytes:
        result = b""

        async def run(connection: Any) -> None:
            nonlocal result
            result = self._encode(await self._store.runner.call(work, connection))

        await self._holder.write(lambda: self._lease.journal + journal_entry(name, result), None, work=run)
        return result

    async def call(self, name: str, send: Callable[[str], Any], lifetime_ms: int, not_sent: Errors) -> bytes:
        holder, lease = self._holder, self._lease
        repeat = lease.open_call is not None
        if repeat:
            await self._renew_for_repeat(lifetime_ms)
        else:
            # A repeat must also have time to arrive, for which it has the length of a lease.
            await holder.write(lambda: lease.journal, name, repeat_for_ms=lifetime_ms - holder.lease_ms)
        self.unrepeatable = lifetime_ms <= holder.lease_ms
        try:
            value = await self._store.runner.call(send, provider_key(lease.nonce, name))
        except not_sent:
            if not repeat:  # an earlier attempt's may still have arrived
                lease.open_call = None
            raise
        result = self._encode(value)
        lease.journal, lease.open_call = lease.journal + journal_entry(name, result), None
        if self.unrepeatable:  # losing this result would park the operation
            await holder.write(lambda: lease.journal, None)
        return result

    async def _renew_for_repeat(self, lifetime_ms: int) -> None:
        holder, lease = self._holder, self._lease
        if not lifetime_ms:
            raise MustPark("unrepeatable")
        await holder.write(lambda: lease.journal, lease.open_call)
        stored = await holder.leases.transact(lambda rows: rows.read(lease.claim.identity))
        if stored is None or stored.holder != lease.holder:
            raise Fenced
        if stored.doubt:
            raise MustPark(stored.doubt)

    def _encode(self, value: object) -> bytes:
        result, most = codec.encode(value), self._store.settings.max_result_bytes
        if len(self._lease.journal) + len(result) > most:
            raise ResultNotStorable(
                f"The results of the steps are over {most} bytes together. "
                "Return less, or raise max_result_bytes."
            )
        return result

    def end(self) -> None:
        self._over = True

    def check_finished(self) -> None:
        """The function has returned. It may have caught a step's own error, if that step did nothing."""
        failure = self.failure
        if self._running is not None:
            raise SetupError(f"The function returned during step {self._running!r}. Await each step.")
        if failure and (self._lease.open_call or isinstance(failure, OncewardError | Fenced | MustPark)):
            raise failure
        if self._lease.open_call or len(self._names) < len(self._recorded):
            raise MustPark("steps-changed")

    @property
    def untouched(self) -> bool:
        """Nothing was committed or sent, by this attempt or an earlier one."""
        return not (self._lease.journal or self._lease.open_call or self._running)


class _Steps:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.scope, _, self.key = progress.identity

    async def _atomic(self, name: str, work: Callable[[Any], Any]) -> Any:
        return await self._progress.step(name, lambda: self._progress.atomic(name, work), is_call=False)

    async def _call(
        self, name: str, send: Callable[[str], Any], key_lifetime: Duration | None, not_sent: Errors
    ) -> Any:
        lifetime_ms = 0 if key_lifetime is None else milliseconds("key_lifetime", key_lifetime)
        kinds = not_sent if isinstance(not_sent, tuple) else (not_sent,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise SetupError("not_sent must be an exception class, or a tuple of them.")
        progress = self._progress
        return await progress.step(name, lambda: progress.call(name, send, lifetime_ms, kinds), is_call=True)


class AsyncSteps(_Steps):
    """The first argument of a function under `AsyncOnceward.steps`. It also has `scope` and `key`."""

    async def atomic[T](self, name: str, work: Callable[[Any], Awaitable[T]]) -> T:
        """Commit `work(conn)` and the step's result together, or give the result recorded before."""
        result: T = await self._atomic(name, work)
        return result

    async def call[T](
        self,
        name: str,
        send: Callable[[str], Awaitable[T]],
        *,
        key_lifetime: Duration | None = KEY_LIFETIME,
        not_sent: Errors = (),
    ) -> T:
        """Run `send(provider_key)` outside any transaction, or give the result recorded before.

        `key_lifetime` is how long the provider remembers a key; None if it ignores keys, and then the call is
        never repeated. `not_sent` names errors which prove that the provider did nothing.
        """
        result: T = await self._call(name, send, key_lifetime, not_sent)
        return result


class Steps(_Steps):
    """The first argument of a function under `Onceward.steps`. It also has `scope` and `key`."""

    def atomic[T](self, name: str, work: Callable[[Any], T]) -> T:
        """Commit `work(conn)` and the step's result together, or give the result recorded before."""
        result: T = run_sync(self._atomic(name, work))
        return result

    def call[T](
        self,
        name: str,
        send: Callable[[str], T],
        *,
        key_lifetime: Duration | None = KEY_LIFETIME,
        not_sent: Errors = (),
    ) -> T:
        """Run `send(provider_key)` outside any transaction, or give the result recorded before.

        `key_lifetime` is how long the provider remembers a key; None if it ignores keys, and then the call is
        never repeated. `not_sent` names errors which prove that the provider did nothing.
        """
        result: T = run_sync(self._call(name, send, key_lifetime, not_sent))
        return result
