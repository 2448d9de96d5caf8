"""Steps into the protocol of an application that runs in the test's process, for one key."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from onceward.core.errors import Unavailable
from onceward.core.http import Exchange
from onceward.core.protocol import Turn
from onceward.core.runner import Runner

# Gets the request's runner, and whether only the request's own thread can see the test's rows.
Pause = Callable[[Runner, bool], Awaitable[None]]


class Faults:
    """`pause` is awaited once, when the key is first held. `crash` ends that attempt before its commit."""

    def __init__(self, key: str, *, pause: Pause | None = None, crash: bool = False) -> None:
        self._key, self._pause, self._crash = key, pause, crash
        self.held = False
        self.external = False  # the route's effects were real before the crash

    @contextmanager
    def applied(self) -> Iterator[None]:
        settle = Exchange.settle

        async def settle_or_crash(exchange: Exchange, *args: Any, **options: Any) -> bool:
            if not (self._crash and self.held):
                return await settle(exchange, *args, **options)
            self._crash, self.external = False, exchange.holder.transaction is None
            raise Unavailable("onceward.testing ended this request as a crash would.")

        with ExitStack() as patches:
            patches.enter_context(patch.object(Exchange, "settle", settle_or_crash))
            for name in ("claim", "claim_late"):
                patches.enter_context(patch.object(Turn, name, self._watching(getattr(Turn, name))))
            yield

    def _watching(self, claim: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def watched(turn: Turn, *args: Any, **options: Any) -> Any:
            if self.held and self._is_ours(turn):
                turn._wait_s = 0  # the holder is waiting for this copy
            found = await claim(turn, *args, **options)
            if found is None and not self.held and self._is_ours(turn):
                self.held = True
                if self._pause:
                    this_thread = getattr(turn.transaction.link, "needs_this_thread", False)
                    await self._pause(turn._attempts.runner, this_thread)
            return found

        return watched

    def _is_ours(self, turn: Turn) -> bool:
        return turn._claim is not None and turn._claim.key == self._key
