"""What all the operations of one `Onceward` share."""

import time
from collections import Counter
from collections.abc import Callable, Iterator

from onceward.core.flights import Flights
from onceward.core.gate import Budget, Gate
from onceward.core.ports import Driver, Fault, Mode
from onceward.core.runner import ASYNC, SYNC, Runner, ThreadedRunner
from onceward.core.settings import Settings
from onceward.core.signals import Trace

PURGE_BATCH_ROWS = 1000
_PURGE_INTERVAL_S = 1.0
_MAX_CAUSES = 32


class Store:
    def __init__(self, driver: Driver, settings: Settings, runner: Runner) -> None:
        self.driver = driver
        self.dialect = driver.dialect
        self.settings = settings
        self.runner = runner
        # For callers on an event loop, whichever kind the driver is.
        self.loop_runner = ThreadedRunner(driver.writers + (driver.readers or 0)) if runner is SYNC else ASYNC
        self.mode = Mode(settings.isolation, settings.claim_timeout_ms, settings.lock_timeout_ms)
        self.handler_mode = self.mode._replace(savepoint=True)
        self.counts: Counter[str] = Counter()
        self.flights = Flights(settings.max_queue, self.counts)
        self.bodies = Budget(settings.max_held_bytes)
        self.start_trace: Callable[[], Trace] | None = None
        self.write_gate = self._gate(driver.writers)
        self.read_gate = self.write_gate if driver.readers is None else self._gate(driver.readers)
        self._purge_at_s = time.monotonic() + _PURGE_INTERVAL_S
        self._recorded_since_purge = 0

    def _gate(self, places: int) -> Gate:
        settings = self.settings
        return Gate(
            places, settings.max_queue, settings.queue_timeout_s, self.driver.give_back_spares, self.counts
        )

    def purge_due(self, recorded: int) -> bool:
        """Each purge can remove twice what was recorded since the last, so a backlog always shrinks."""
        self._recorded_since_purge += recorded
        now_s = time.monotonic()
        if now_s < self._purge_at_s and self._recorded_since_purge < PURGE_BATCH_ROWS // 2:
            return False
        self._purge_at_s, self._recorded_since_purge = now_s + _PURGE_INTERVAL_S, 0
        return True

    def classify(self, error: BaseException) -> Fault | None:
        """The meaning of the first database error behind `error`, which frameworks may have wrapped."""
        return next(filter(None, map(self.dialect.classify, causes(error))), None)


def causes(error: BaseException) -> Iterator[BaseException]:
    pending = [error]
    for _ in range(_MAX_CAUSES):
        if not pending:
            return
        yield (error := pending.pop())
        if cause := error.__cause__ or error.__context__:
            pending.append(cause)
        if isinstance(error, BaseExceptionGroup):
            pending.extend(error.exceptions)
