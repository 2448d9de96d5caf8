"""Routes with effects="external". The whole handler is one call that cannot be repeated."""

from onceward.core.errors import (
    OncewardError,
    OutcomeUnknown,
    PreconditionFailed,
    PreconditionRequired,
    Unavailable,
)
from onceward.core.http import Exchange, Route, invites_retry, problem_answer
from onceward.core.records import Answer, Claim, encode_result
from onceward.core.transaction import Transaction
from onceward.hops.lease_rows import Lease, error_name
from onceward.hops.leases import Fenced, Holder, Leases, LeaseTurn, refuse_transaction, unfinished_error

HANDLER = "handler"
# Recorded, these would invite retries until the key expired, and the one after that would run again.
_TRY_LATER_STATUSES = frozenset({408, 425, 429})


class Unkeyed:
    """The `KeyHolder` for a request that came without a key, where that is allowed."""

    transaction = None

    async def claim(self) -> None:
        return None

    async def commit(self, result: bytes) -> bool:
        return True

    async def abandon(self, error: Exception | None) -> bool:
        return False

    async def close(self) -> None:
        return None


class RouteLease:
    """The `KeyHolder` for external effects. It never asks for the handler to run a second time."""

    transaction = None

    def __init__(self, leases: Leases, route: Route, claim: Claim) -> None:
        refuse_transaction(leases.store, 'A route with effects="external"')
        self._holder = Holder(leases, Lease.new(claim, None, HANDLER), route.lease_ms)
        self._turn = LeaseTurn.of(self._holder, route.wait_s)
        self._route, self._fenced = route, False
        self.attempted = False  # the handler may have done something

    async def claim(self) -> bytes | None:
        if self._fenced:
            return await self._holder.answer_elsewhere()
        result = await self._turn.claim()
        self.attempted = result is None
        return result

    async def commit(self, result: bytes) -> bool:
        try:
            await self._holder.complete(result)
        except Fenced:
            self._holder.leases.store.counts["fenced"] += 1
            self._fenced, self._holder.held = True, False
            return False
        except (Unavailable, OutcomeUnknown) as error:
            raise unfinished_error(self._holder.lease.claim.key) from error
        self._turn.completed(result)
        return True

    async def abandon(self, error: Exception | None) -> bool:
        if isinstance(error, PreconditionFailed | PreconditionRequired) and self.attempted:
            if error.status not in self._route.unattempted_statuses:  # as if the handler had answered so
                return not await self.commit(
                    encode_result(problem_answer(error), self._route.max_result_bytes)
                )
            self.attempted = False
        if error is not None:
            self._holder.lease.last_error = error_name(error)
        await self._release()
        # Its own message would tell the client that nothing happened.
        if self.attempted and isinstance(error, OncewardError) and error.status != 500:
            raise unfinished_error(self._holder.lease.claim.key) from error
        return False

    async def close(self) -> None:
        try:
            await self._turn.close()
        finally:
            await self._release()

    async def _release(self) -> None:
        await self._holder.release("unrepeatable", free=not self.attempted)


class ExternalExchange(Exchange):
    """Nothing shows whether the handler wrote or called anyone, so a refusal is recorded as if it had."""

    async def _is_recorded(self, answer: Answer, transaction: Transaction | None, handled: bool) -> bool:
        holder, status = self.holder, answer.status
        if isinstance(holder, RouteLease):
            holder.attempted &= handled and status not in self._route.unattempted_statuses
            if not holder.attempted:
                return False
        if await super()._is_recorded(answer, None, handled):
            return True
        return status < 500 and status not in _TRY_LATER_STATUSES and not invites_retry(answer)
