"""Runs a steps function: for its caller, or for a completer once the caller has gone."""

import logging
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import Any

from onceward.core import codec
from onceward.core.errors import InvalidRequest, RequestTooLarge, ResultNotStorable, SetupError
from onceward.core.fingerprint import fingerprint_payload
from onceward.core.keys import check_key, check_name
from onceward.core.records import Claim, Outcome, decode_result, encode_result
from onceward.core.runner import SYNC, run_sync
from onceward.core.settings import Duration, count, milliseconds, seconds
from onceward.core.store import Store
from onceward.hops.lease_rows import Lease, Reason, error_name
from onceward.hops.leases import Fenced, Holder, Leases, LeaseTurn, refuse_transaction, unfinished_error
from onceward.hops.steps import AsyncSteps, MustPark, Progress, Steps
from onceward.hops.steps_route import current_route

log = logging.getLogger("onceward")


_OF_THE_ROUTE: Any = sentinel("OF_THE_ROUTE")  # not None, which a missing header or user would give


class Definition:
    """A function and its options, under the name by which a completer finds it."""

    function: Callable[[Any, Any], Any]

    def __init__(
        self, store: Store, name: str, lease: Duration, retention: Duration | None, max_runs: int
    ) -> None:
        if callable(name):
            raise SetupError('Give the operation a name that will not change: @once.steps("payout").')
        self.store, self.name = store, check_name("operation", name)
        self.lease_ms, self._max_runs = milliseconds("lease", lease), count("max_runs", max_runs)
        default_ms = store.settings.retention_ms
        self._retention_ms = default_ms if retention is None else milliseconds("retention", retention)

    def register(self, function: Callable[[Any, Any], Any], known: dict[str, Definition]) -> Definition:
        if self.store.runner is SYNC and iscoroutinefunction(function):
            raise SetupError("Onceward was given an async function. Use AsyncOnceward for it.")
        if self.store.runner is not SYNC and not iscoroutinefunction(function):
            raise SetupError("AsyncOnceward.steps needs an async function, which awaits each step.")
        if known.setdefault(self.name, self) is not self:
            raise SetupError(f"Two functions are named {self.name!r}. A completer could not tell them apart.")
        self.function = function
        return self

    async def run(self, scope: Any, key: Any, payload: Any, wait: Duration | None) -> Outcome[Any]:
        refuse_transaction(self.store, "Steps")
        route = current_route()
        if scope is not _OF_THE_ROUTE and key is not _OF_THE_ROUTE:
            fingerprint = bytes(fingerprint_payload(payload))
            claim = Claim(
                check_name("scope", scope), self.name, check_key(key), fingerprint, self._retention_ms
            )
        elif route and scope is key:
            claim = route.claim_for(self.name, self._retention_ms)
        else:
            raise SetupError('Give both scope= and key= or, in a route with effects="steps", neither.')
        if route is None:
            return await self._run(claim, payload, wait)
        with route.running(claim):
            return await self._run(claim, payload, wait)

    async def _run(self, claim: Claim, payload: Any, wait: Duration | None) -> Outcome[Any]:
        store = self.store
        holder = self._holder(Lease.new(claim, self._encode(payload)))
        turn = LeaseTurn.of(
            holder, store.settings.wait_s if wait is None else seconds("wait", wait, least_s=0)
        )
        try:
            try:
                result = await turn.claim()
            except BaseException:
                await turn.close()
                await holder.release(free=not holder.resumed)
                raise
            if result is not None:
                return Outcome(decode_result(result), replayed=True)
            try:
                result = await self._attempt(holder, has_caller=True)
            except Fenced:
                return Outcome(decode_result(await holder.answer_elsewhere()), replayed=True)
            turn.completed(result)
            return Outcome(decode_result(result), replayed=False)
        finally:
            await turn.close()

    async def resume(self, scope: str, key: str) -> bool:
        """For a completer. Says whether it finished the operation."""
        wanted = Lease.new(Claim(scope, self.name, key, b"", 0), None)
        holder = self._holder(wanted)
        got = await holder.leases.transact(lambda rows: holder.take_over(rows, max_runs=self._max_runs))
        if isinstance(got, str):
            holder.note_parked(got)
        if got is not True:
            return False
        try:
            await self._attempt(holder, has_caller=False)
        except Exception:
            return False  # logged, and stored with the operation
        self.store.counts["completer_finished"] += 1
        return True

    def _holder(self, lease: Lease) -> Holder:
        return Holder(Leases(self.store, self.store.runner, lease.claim.scope), lease, self.lease_ms)

    def _encode(self, payload: Any) -> bytes:
        try:
            stored = codec.encode(payload)
        except ResultNotStorable as error:
            raise InvalidRequest(f"The payload cannot be stored. {error}") from None
        if len(stored) > (most := self.store.settings.max_result_bytes):
            raise RequestTooLarge(f"The payload is over {most} bytes. Send less, or raise max_result_bytes.")
        return stored

    async def _attempt(self, holder: Holder, *, has_caller: bool) -> bytes:
        store, progress = self.store, Progress(holder)
        store.counts["resumes"] += holder.resumed
        op = Steps(progress) if store.runner is SYNC else AsyncSteps(progress)
        try:
            try:
                # Every attempt gets the stored payload, so that the first sees what a completer would.
                value = await store.runner.call(self.function, op, codec.decode(holder.lease.payload or b""))
            finally:
                progress.end()
            progress.check_finished()
            result = encode_result(value, store.settings.max_result_bytes)
            await holder.complete(result)
        except BaseException as error:
            await self._give_up(holder, progress, error, free=has_caller and progress.untouched)
            raise
        return result

    async def _give_up(self, holder: Holder, progress: Progress, error: BaseException, *, free: bool) -> None:
        """Returns if `error` may go to the caller, who will take it to mean that nothing happened."""
        lease, failure = holder.lease, progress.failure
        cause = failure if isinstance(failure, Fenced | MustPark) else error
        reason: Reason | None = cause.reason if isinstance(cause, MustPark) else None
        if lease.open_call and progress.unrepeatable:
            reason = "unrepeatable"
        if not isinstance(cause, MustPark):
            lease.last_error = error_name(cause)
        stored = await holder.release(reason, free=free)
        if not isinstance(error, Exception) or (free and stored):
            return
        if isinstance(cause, Fenced):
            self.store.counts["fenced"] += 1
            raise Fenced from None
        log.warning("An attempt at %r ended unfinished: %s.", self.name, error_name(cause))
        if not isinstance(error, SetupError):
            raise unfinished_error(lease.claim.key) from error


class Operation[T]:
    """Made by `Onceward.steps`."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition

    def __call__(
        self,
        *,
        scope: Any = _OF_THE_ROUTE,
        key: Any = _OF_THE_ROUTE,
        payload: Any = None,
        wait: Duration | None = None,
    ) -> Outcome[T]:
        """In a route with effects="steps", leave out `scope` and `key`."""
        return run_sync(self._definition.run(scope, key, payload, wait))


class AsyncOperation[T]:
    """Made by `AsyncOnceward.steps`."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition

    async def __call__(
        self,
        *,
        scope: Any = _OF_THE_ROUTE,
        key: Any = _OF_THE_ROUTE,
        payload: Any = None,
        wait: Duration | None = None,
    ) -> Outcome[T]:
        """In a route with effects="steps", leave out `scope` and `key`."""
        return await self._definition.run(scope, key, payload, wait)
