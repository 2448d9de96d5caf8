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

import dataclasses
from enum import Enum, auto
from typing import Any

from msgspec.structs import replace

from onceward.core.attempts import Attempts
from onceward.core.errors import InFlight, OncewardError, SetupError
from onceward.core.http import DENIALS, Exchange
from onceward.core.keys import check_name
from onceward.core.protocol import Turn
from onceward.core.records import BUSY, Answer, Claim, decode_result
from onceward.core.runner import Operation
from onceward.core.transaction import CURRENT, Phase, Transaction
from onceward.core.transient import Transient
from onceward.web.early import EarlyPlace, queue_early
from onceward.web.exchanges import open_exchange
from onceward.web.guarded import Guarded, HandlerSkipped, LateTurn, NotBegun

_NO_LINK: Any = None


def is_undone(exchange: Exchange | LateExchange, status: int) -> bool:
    """Whether this answer rolled back what the handler committed, so that its follow-up work must not run."""
    return (status == 412 or status >= 500) and exchange.transaction is not None


class Key(Enum):
    UNKNOWN = auto()  # the caller is not identified yet
    HELD = auto()
    WANTED = auto()  # claim it before the next pass
    DECIDED = auto()  # the handler will not run


class LateExchange(Transient):
    """Has the methods of an `Exchange`."""

    _guarded: Guarded
    _claim: Claim | OncewardError | None  # with no scope yet, or the error for an unfit key
    _line: str  # equal ones queue as one caller
    key: Key = Key.UNKNOWN
    transaction: Transaction | None = None
    entered: bool = False  # this pass got through every check before the handler
    likely_status: int = 503  # for a framework whose hooks must see some response of a skipped pass
    _caller: str | None = None
    _exchange: Exchange | None = None
    _keyless: Attempts | None = None  # behind `_exchange`, if that began without a key
    _turn: LateTurn | None = None  # its holder then, also in later passes
    _not_begun: NotBegun | None = None
    _place: EarlyPlace | None = None
    _verdict: Answer | OncewardError | None = None
    _in_lobby: bool = False
    _vetted: bool = False
    _skipped: bool = False

    @property
    def has_key(self) -> bool:
        return isinstance(self._claim, Claim)

    async def replay(self) -> Answer | None:
        """The answer to give in the handler's place, or None to make a pass."""
        self.entered = self._skipped = False
        if self._exchange or self._not_begun or self._in_lobby or self._verdict:  # from an earlier pass
            if await self._goes_on():
                return None
            if self._vetted and isinstance(self._verdict, Answer):
                return self._verdict
            await self.close()
        guarded = self._guarded
        if guarded.external:
            if self.key is Key.UNKNOWN:
                await guarded.lobby.enter(guarded.runner, self._line)
                self._in_lobby = True
        elif guarded.authentication_queries is False and self.key is Key.UNKNOWN:
            if guarded.store.write_gate.waiting.size and isinstance(self._claim, Claim):
                self._place = await queue_early(guarded, self._line, self._claim)
            self.transaction = self._not_begun = NotBegun(
                guarded.store, _NO_LINK, hooks=[], other_databases=guarded.route.other_databases
            )
        else:
            await self._begin_keyless()
        return None

    async def _goes_on(self) -> bool:
        """Whether the last pass's exchange has begun another. If not, the key may be decided."""
        if self._exchange and self._keyless and self.key is Key.UNKNOWN:  # it counts the attempts
            await self._exchange.replay()
            self.transaction = self._keyless.transaction
            return True
        if self._exchange and self._caller is not None and self._verdict is None:
            self._verdict = await self._exchange.replay()
            if self._verdict is None:
                self.key, self.transaction = Key.HELD, self._exchange.transaction
                return True
        if self._verdict is not None:
            self.key = Key.DECIDED
            if isinstance(self._verdict, OncewardError):
                raise self._verdict
            self.likely_status = self._verdict.status
        return False

    async def _begin_keyless(self) -> None:
        store, runner, route = self._guarded.store, self._guarded.runner, self._guarded.route
        self._keyless = Attempts(store, runner, self._line, store.handler_mode, likely=self._likely_claim())
        self._turn = LateTurn(self._keyless, None, route.wait_s)
        self._exchange = Exchange(route, self._turn, runner, keyed=False)
        await self._exchange.replay()
        self.transaction = self._keyless.transaction

    def _likely_claim(self) -> Claim | None:
        caller = self._guarded.callers.likely(self._line)
        if not (caller and self.key is Key.UNKNOWN and isinstance(self._claim, Claim)):
            return None
        claim = replace(self._claim, scope=caller)
        is_copy = self._guarded.store.flights.busy(claim.identity)  # which waits for the first
        return None if is_copy else claim

    async def identify(self, caller: object) -> None:
        """Call it in the context that the handler will inherit. Raises HandlerSkipped to end the pass."""
        if not (self._not_begun and self._not_begun.wanted):
            try:
                name = check_name("scope", caller)
                if self._caller is None:
                    await self._claim_for(name)
                elif name != self._caller:
                    raise SetupError("scope= gave two different callers for one request. It must be stable.")
            except OncewardError as error:
                self.key, self._verdict, self.likely_status = Key.DECIDED, error, error.status
            finally:
                if self._in_lobby:
                    self._leave_lobby()
            if self.key is Key.HELD:
                if self._turn:
                    self._turn.identified()
                return
            if self.key is not Key.WANTED and not isinstance(self._verdict, OncewardError):
                return
        self._skipped = True
        raise HandlerSkipped

    def _claim_for(self, caller: str) -> Operation[None]:
        claim = self._claim
        if isinstance(claim, OncewardError):
            raise claim
        self._caller, claim = caller, claim and replace(claim, scope=caller)
        if self._guarded.external:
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
        self.key, self._exchange = Key.WANTED, Exchange(guarded.route, turn, guarded.runner, keyed=True)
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
        self.key, guarded = Key.WANTED, self._guarded
        if not (inside := self._place.take(caller) if self._place else None):
            guarded.callers.confirm(self._line, caller)
        try:
            self._exchange = exchange = open_exchange(
                guarded.store, guarded.runner, guarded.route, caller, claim, inside
            )
            if recorded := await exchange.replay():
                self.key, self._verdict, self.likely_status = Key.DECIDED, recorded, recorded.status
                await exchange.close()
                await self._begin_keyless()  # for what the remaining checks write
            else:
                self.key, self.transaction = Key.HELD, exchange.transaction
        finally:
            CURRENT.set(self.transaction)

    async def _take_lease(self, caller: str, claim: Claim | None) -> None:
        store, runner, route = self._guarded.store, self._guarded.runner, self._guarded.route
        self.key = Key.WANTED
        self._exchange = open_exchange(store, runner, dataclasses.replace(route, wait_s=0), caller, claim)
        try:
            self._verdict = recorded = await self._exchange.replay()
        except InFlight:
            await self._exchange.close()
            self._exchange = open_exchange(store, runner, route, caller, claim)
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

    def settle(self, answer: Answer, *, handled: bool = True) -> Operation[bool]:
        if self._exchange is None or self._is_void():
            return self._settle_without_key(answer)
        # Nothing was attempted, so only a refusal to record is kept.
        if self._guarded.external and not self.entered:
            handled = answer.status in self._guarded.route.recorded_statuses
        if self._turn:
            self._turn.refused = 400 <= answer.status < 500 and answer.status != 412
        return self._exchange.settle(answer, handled=handled)

    async def _settle_without_key(self, answer: Answer) -> bool:
        if not self._is_void():
            return True
        denied = self.key is Key.DECIDED and answer.status in DENIALS and not self._skipped
        await self._end_void_pass()
        return denied

    async def abandon(self, error: Exception | None) -> bool:
        if self._is_void():
            await self._end_void_pass()
            return True
        if self._guarded.external and not self.entered:
            return not await self.settle(Answer(500, [], b""))
        return self._exchange is not None and await self._exchange.abandon(error)

    def _is_void(self) -> bool:
        return self.key in (Key.WANTED, Key.DECIDED) or bool(self._not_begun and self._not_begun.wanted)

    async def _end_void_pass(self) -> None:
        if self._not_begun and self._not_begun.wanted:
            self._guarded.authentication_queries, self._not_begun = True, None
            if self._exchange and self.key is Key.HELD:
                await self._exchange.close()
        elif self.key is Key.DECIDED:
            self._vetted = True
        keyless, self._keyless = self._keyless, None
        if keyless:
            # `finish` makes sure that a record which this transaction saw is safe to tell a client.
            await (keyless.finish() if self.key is Key.DECIDED else keyless.close())

    async def close(self) -> None:
        if self._in_lobby:
            self._leave_lobby()
        if self._caller is None and (self._place or (self._keyless and self._keyless.likely)):
            self._guarded.callers.doubt(self._line)
        if self._not_begun:
            self._not_begun.phase = Phase.ANSWERED
        if self._exchange:
            await self._exchange.close()

    def _leave_lobby(self) -> None:
        self._in_lobby = False
        self._guarded.lobby.leave(self._line)
