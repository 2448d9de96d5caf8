"""Routes with effects="steps". The handler may run again, because each operation that it calls resumes.

The operations hold the leases. The route only pins its key to the request, with a pending record that
expires: work that a client abandons is the completer's to finish, and leaves nothing behind here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import sha256

from onceward.core.errors import OncewardError, OutcomeUnknown, SetupError, Unavailable
from onceward.core.http import DENIALS, Exchange
from onceward.core.keys import MAX_KEY_CHARACTERS
from onceward.core.protocol import Turn
from onceward.core.records import Answer, Claim, Identity, Record
from onceward.core.transaction import Transaction
from onceward.hops.lease_rows import LeaseRows
from onceward.hops.leases import Fenced, Leases, refuse_transaction, unfinished_error

_ROUTE: ContextVar[StepsRoute | None] = ContextVar("onceward_steps_route", default=None)


class _PinTurn(Turn, kw_only=True):
    """When `claim` gives None, the key is pinned to this request. `resumed` if it was before."""

    leases: Leases
    resumed: bool = False

    async def _try(self, claim: Claim) -> Record | None:
        attempts = self._attempts
        while True:
            (record,) = await attempts.begin((claim,))
            rows = self.leases.rows(attempts)
            try:
                if record is None:
                    await attempts.run_own(rows.pin(claim))
            except Exception as error:
                if await attempts.fail(error, ours=True):
                    continue
                raise
            if record is not None:
                await attempts.finish()
                # Only a pin expires. Any other pending record is a lease, whose handler must not run again.
                is_pin = record.state == "pending" and record.expires_at_ms is not None
                self.resumed = is_pin and record.fingerprint == claim.fingerprint
                return None if self.resumed else record
            if await attempts.commit(()):
                return None

    def completed(self, claim: Claim, result: bytes) -> None:
        self._land(Record("completed", claim.fingerprint, result))


class StepsRoute:
    """The `KeyHolder` for effects that are all in steps."""

    transaction = None

    def __init__(self, leases: Leases, claim: Claim, wait_s: float) -> None:
        refuse_transaction(leases.store, 'A route with effects="steps"')
        self._leases, self._claim = leases, claim
        self._turn = _PinTurn(leases.attempts(), claim, wait_s, leases=leases)
        self._running = False
        self.asked = False  # the handler has called an operation
        self.unfinished: set[Identity] = set()
        self._finished: set[Identity] = set()
        self._under_way: set[Identity] = set()

    async def claim(self) -> bytes | None:
        result = await self._turn.claim()
        self._running, self.asked, self.unfinished, self._finished = result is None, False, set(), set()
        _ROUTE.set(self)
        return result

    def claim_for(self, operation: str, retention_ms: int) -> Claim:
        """It has the request's fingerprint, since a retry may build its payload from a clock or a row."""
        claim = self._claim
        key = f"{claim.operation}:{claim.key}"
        if len(key) > MAX_KEY_CHARACTERS:
            key = sha256(key.encode()).hexdigest()
        if (claim.scope, operation, key) in self._finished | self._under_way:
            raise SetupError(
                f"This request has already called {operation!r}, so a second call would only replay the "
                "first. Loop inside the function, or give each call a scope and a key of its own."
            )
        return Claim(claim.scope, operation, key, claim.fingerprint, max(retention_ms, claim.retention_ms))

    @contextmanager
    def running(self, claim: Claim) -> Iterator[None]:
        """Around each operation that the handler calls."""
        identity, self.asked = claim.identity, True
        self.unfinished.add(identity)
        self._under_way.add(identity)
        try:
            yield
        except Exception as error:
            # The function's own exception gets out only if nothing was committed or sent.
            if not isinstance(error, OncewardError) or not (error.retry_after_s or error.status == 500):
                self.unfinished.discard(identity)
            raise
        finally:
            self._under_way.discard(identity)
        self.unfinished.discard(identity)
        self._finished.add(identity)

    def check_refusal(self, status: int) -> None:
        """A check above the operation may be refusing because of what that operation has done so far."""
        if self._turn.resumed and not self.asked and 400 <= status < 500 and status not in DENIALS:
            raise unfinished_error(self._claim.key)

    async def commit(self, result: bytes) -> bool:
        async def unpin(rows: LeaseRows) -> None:
            if not await rows.unpin(self._claim):
                raise Fenced

        self._running = False
        try:
            await self._leases.transact(unpin, results=((self._claim, result),))
        except Fenced:  # a copy has answered first
            return False
        except (Unavailable, OutcomeUnknown) as error:
            raise unfinished_error(self._claim.key) from error
        self._leases.store.counts["runs"] += 1
        self._turn.completed(self._claim, result)
        return True

    async def abandon(self, error: Exception | None) -> bool:
        running, self._running = self._running, False
        if running and isinstance(error, OncewardError) and error.retry_after_s is None:
            self.check_refusal(error.status)
        if running and not (self._turn.resumed or self.unfinished or self._finished):
            await self._leases.transact(lambda rows: rows.unpin(self._claim))
        return False

    async def close(self) -> None:
        self._running = False
        if _ROUTE.get() is self:
            _ROUTE.set(None)
        await self._turn.close()


def current_route() -> StepsRoute | None:
    route = _ROUTE.get()
    return route if route is not None and route._running else None


class StepsExchange(Exchange):
    """No answer is final while an operation is unfinished, even if the handler caught that error."""

    holder: StepsRoute

    async def _is_recorded(self, answer: Answer, transaction: Transaction | None, handled: bool) -> bool:
        self.holder.check_refusal(answer.status)
        return not self.holder.unfinished and await super()._is_recorded(answer, None, handled)
