"""An exchange that starts before authentication, for frameworks that authenticate inside the request.

The adapter runs the framework's whole request once per pass, and calls back twice in each:

    start ──> authentication ──> identify ──> other checks ──> enter ──> handler ──> clean-up ──> settle

Authentication usually queries through the session that the handler goes on to use. So a pass starts in a
transaction without a key, and `identify` claims in that transaction. Where a route's authentication has
been seen to need no database, `identify` begins it instead, which holds no connection for strangers and
saves round trips. Should such a route query after all, that pass is stopped and made again the first way.

Whatever a completed key dictates goes out only after a pass in which the application could have said 401
or 403. A key that is in flight is waited for between passes, when the request holds no connection.
"""

from dataclasses import replace
from enum import Enum, auto
from typing import Any, Self

from onceward.core.attempts import Attempts
from onceward.core.errors import InFlight, OncewardError, SetupError
from onceward.core.gate import Gate
from onceward.core.http import DENIALS, Exchange, Route
from onceward.core.keys import check_name
from onceward.core.protocol import Turn
from onceward.core.records import BUSY, Answer, Claim, decode_result
from onceward.core.runner import Operation, Runner
from onceward.core.store import Store
from onceward.core.transaction import CURRENT, Phase, Transaction
from onceward.web.callers import Callers
from onceward.web.exchanges import open_exchange


class HandlerSkipped(Exception):
    """Onceward answers this request, or starts it again, without the handler. Let it pass."""


def is_undone(exchange: "Exchange | LateExchange", status: int) -> bool:
    """Whether this answer rolled back what the handler committed, so that its follow-up work must not run."""
    return (status == 412 or status >= 500) and exchange.holder.transaction is not None


class Guarded:
    """A protected route on one database, and what has been learned of its authentication."""

    def __init__(self, store: Store, runner: Runner, route: Route, lobby: Gate, callers: Callers) -> None:
        self.store, self.runner, self.route, self.lobby = store, runner, route, lobby
        self.callers = callers
        self.authentication_queries: bool | None = None


def lobby_for(store: Store) -> Gate:
    """A lease is claimed on a second connection, so those that hold a first must leave one free."""
    settings = store.settings
    return Gate(max(store.driver.writers - 1, 1), settings.max_queue, settings.queue_timeout_s)


class _NotBegun(Transaction):
    """Stands where the transaction will be, so that nothing can write outside it meanwhile."""

    link: Any = None

    def __init__(self, guarded: Guarded) -> None:
        self.store, self.other_databases = guarded.store, guarded.route.other_databases
        self.enclosing, self.phase, self.wanted = CURRENT.get(), Phase.OPEN, False

    def require_open(self) -> None:
        self.wanted = True
        raise HandlerSkipped


class _LateTurn(Turn):
    """What authentication committed, such as a time of last use, is kept without pinning a refusal."""

    refused = False
    _earlier_hooks: int | None = None  # None if authentication kept nothing

    def identified(self) -> None:
        transaction = self.transaction
        self._earlier_hooks = len(transaction.hooks) if transaction.kept else None
        transaction.kept = False

    async def abandon(self, error: Exception | None) -> bool:
        refused, hooks, self.refused, self._earlier_hooks = self.refused, self._earlier_hooks, False, None
        if error or not refused or hooks is None or self.transaction.fault:
            return await super().abandon(error)
        del self.transaction.hooks[hooks:]
        return not await self._attempts.commit(()) or await self._completed_elsewhere()


class Key(Enum):
    UNKNOWN = auto()  # the caller is not identified yet
    HELD = auto()
    WANTED = auto()  # claim it before the next pass
    DECIDED = auto()  # the handler will not run


class LateExchange:
    """Has the methods of an `Exchange` and of its holder."""

    def __init__(self, guarded: Guarded, claim: Claim | OncewardError | None, line: str) -> None:
        """`claim` has no scope yet, or is the error for an unfit key. Equal `line`s queue as one caller."""
        self._guarded, self._store, self._runner = guarded, guarded.store, guarded.runner
        self._claim, self._line = claim, line
        self._external = guarded.route.effects != "database"
        self._caller: str | None = None
        self._exchange: Exchange | None = None
        self._keyless: Attempts | None = None  # behind `_exchange`, if that began without a key
        self._turn: _LateTurn | None = None  # its holder then, also in later passes
        self._not_begun: _NotBegun | None = None
        self._verdict: Answer | OncewardError | None = None
        self._in_lobby = self._vetted = self._skipped = False
        self.key = Key.UNKNOWN
        self.transaction: Transaction | None = None
        self.entered = False  # this pass got through every check before the handler
        self.likely_status = 503  # for a framework whose hooks must see some response of a skipped pass

    @property
    def holder(self) -> Self:
        return self

    @property
    def has_key(self) -> bool:
        return isinstance(self._claim, Claim)

    async def replay(self) -> Answer | None:
        """The answer to give in the handler's place, or None to make a pass."""
        self.entered = self._skipped = False
        if self._exchange and self._keyless and self.key is Key.UNKNOWN:  # it counts the attempts
            await self._exchange.replay()
            self.transaction = self._keyless.transaction
            return None
        if self._exchange and self._caller is not None and self._verdict is None:
            self._verdict = await self._exchange.replay()
            if self._verdict is None:
                self.key, self.transaction = Key.HELD, self._exchange.holder.transaction
                return None
        if self._verdict is not None:
            self.key = Key.DECIDED
            if self._vetted and isinstance(self._verdict, Answer):
                return self._verdict
            if isinstance(self._verdict, OncewardError):
                raise self._verdict
            self.likely_status = self._verdict.status
        if self._exchange or self._not_begun or self._in_lobby:  # from an earlier pass
            await self.close()
        if self._external:
            if self.key is Key.UNKNOWN:
                await self._guarded.lobby.enter(self._runner, self._line)
                self._in_lobby = True
        elif self._guarded.authentication_queries is False and self.key is Key.UNKNOWN:
            self.transaction = self._not_begun = _NotBegun(self._guarded)
        else:
            await self._begin_keyless()
        return None

    async def _begin_keyless(self) -> None:
        route = self._guarded.route
        self._keyless = Attempts(self._store, self._runner, self._line, self._store.handler_mode)
        self._keyless.likely = self._likely_claim()
        self._turn = _LateTurn(self._keyless, None, route.wait_s)
        self._exchange = Exchange(route, self._turn, self._runner, keyed=False)
        await self._exchange.replay()
        self.transaction = self._keyless.transaction

    def _likely_claim(self) -> Claim | None:
        caller = self._guarded.callers.likely(self._line)
        if not (caller and self.key is Key.UNKNOWN and isinstance(self._claim, Claim)):
            return None
        claim = Claim(caller, *self._claim[1:])
        return None if self._store.flights.busy(claim.identity) else claim  # a copy waits for the first

    async def identify(self, caller: object) -> None:
        """Call it in the context that the handler will inherit. Raises HandlerSkipped to end the pass."""
        if not self._began_too_late():
            try:
                name = check_name("scope", caller)
                if self._caller is None:
                    await self._claim_for(name)
                elif name != self._caller:
                    raise SetupError("scope= gave two different callers for one request. It must be stable.")
            except OncewardError as error:
                self.key, self._verdict, self.likely_status = Key.DECIDED, error, error.status
            finally:
                self._leave_lobby()
            if self._turn and self.key is Key.HELD:
                self._turn.identified()
            if self.key is not Key.WANTED and not isinstance(self._verdict, OncewardError):
                return
        self._skipped = True
        raise HandlerSkipped

    def _claim_for(self, caller: str) -> Operation[None]:
        if isinstance(self._claim, OncewardError):
            raise self._claim
        self._caller = caller
        claim = self._claim and Claim(caller, *self._claim[1:])
        if self._external:
            return self._take_lease(caller, claim)
        if self._keyless and self._turn:
            return self._claim_late(self._keyless, self._turn, claim)
        return self._begin(caller, claim)

    async def _claim_late(self, attempts: Attempts, turn: Turn, claim: Claim | None) -> None:
        guarded = self._guarded
        guarded.authentication_queries = guarded.authentication_queries or attempts.transaction.joined
        self.key = Key.HELD
        if claim is None:
            return
        guarded.callers.confirm(self._line, claim.scope)
        self.key, self._exchange = Key.WANTED, Exchange(guarded.route, turn, self._runner, keyed=True)
        try:
            record = await turn.claim_late(claim)
        except Exception:
            return  # the claim before the next pass meets the same fault, and retries or explains it
        if record is None:
            self.key = Key.HELD
        elif record is not BUSY:
            self.key, self.likely_status = Key.DECIDED, 422
            if record.result and record.fingerprint == claim.fingerprint:
                self.likely_status = getattr(decode_result(record.result), "status", 500)

    async def _begin(self, caller: str, claim: Claim | None) -> None:
        assert self._not_begun is not None
        CURRENT.set(self._not_begun.enclosing)
        self.key = Key.WANTED
        try:
            self._exchange = open_exchange(self._store, self._runner, self._guarded.route, caller, claim)
            if recorded := await self._exchange.replay():
                self.key, self._verdict, self.likely_status = Key.DECIDED, recorded, recorded.status
                await self._exchange.holder.close()
                await self._begin_keyless()  # for what the remaining checks write
            else:
                self.key, self.transaction = Key.HELD, self._exchange.holder.transaction
        finally:
            CURRENT.set(self.transaction)

    async def _take_lease(self, caller: str, claim: Claim | None) -> None:
        route = self._guarded.route
        self.key = Key.WANTED
        self._exchange = open_exchange(self._store, self._runner, replace(route, wait_s=0), caller, claim)
        try:
            self._verdict = recorded = await self._exchange.replay()
        except InFlight:
            await self._exchange.holder.close()
            self._exchange = open_exchange(self._store, self._runner, route, caller, claim)
        else:
            self.key, self.likely_status = (Key.DECIDED, recorded.status) if recorded else (Key.HELD, 503)

    def enter(self) -> None:
        """Call it just before the handler. Raises HandlerSkipped if the handler must not run."""
        self.entered = True
        if self.key is not Key.HELD:
            self._skipped = True
            raise HandlerSkipped

    def deny(self, answer: Answer | OncewardError) -> None:
        """The adapter has found that the application refuses this caller, whatever the key says."""
        self._verdict = answer

    def check_answer_size(self, size_bytes: int) -> None:
        if self._exchange and self.key is Key.HELD:
            self._exchange.check_answer_size(size_bytes)

    async def settle(self, answer: Answer, *, handled: bool = True) -> bool:
        if self._is_void():
            denied = self.key is Key.DECIDED and answer.status in DENIALS and not self._skipped
            await self._end_void_pass()
            return denied
        if self._external and not self.entered:  # nothing was attempted, so only a refusal to record is kept
            handled = answer.status in self._guarded.route.recorded_statuses
        if self._turn:
            self._turn.refused = 400 <= answer.status < 500 and answer.status != 412
        return self._exchange is None or await self._exchange.settle(answer, handled=handled)

    async def abandon(self, error: Exception | None) -> bool:
        if self._is_void():
            await self._end_void_pass()
            return True
        if self._external and not self.entered:
            return not await self.settle(Answer(500, [], b""))
        return self._exchange is not None and await self._exchange.holder.abandon(error)

    def _began_too_late(self) -> bool:
        return self._not_begun is not None and self._not_begun.wanted

    def _is_void(self) -> bool:
        return self.key in (Key.WANTED, Key.DECIDED) or self._began_too_late()

    async def _end_void_pass(self) -> None:
        if self._began_too_late():
            self._guarded.authentication_queries, self._not_begun = True, None
            if self._exchange and self.key is Key.HELD:
                await self._exchange.holder.close()
        elif self.key is Key.DECIDED:
            self._vetted = True
        keyless, self._keyless = self._keyless, None
        if keyless:
            # `finish` makes sure that a record which this transaction saw is safe to tell a client.
            await (keyless.finish() if self.key is Key.DECIDED else keyless.close())

    async def close(self) -> None:
        self._leave_lobby()
        if self._caller is None and self._keyless and self._keyless.likely:
            self._guarded.callers.doubt(self._line)
        if self._not_begun:
            self._not_begun.phase = Phase.ANSWERED
        if self._exchange:
            await self._exchange.holder.close()

    def _leave_lobby(self) -> None:
        if self._in_lobby:
            self._in_lobby = False
            self._guarded.lobby.leave(self._line)
