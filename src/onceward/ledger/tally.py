"""Adds up the counters of a server's workers."""

import asyncio
import multiprocessing
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress

from onceward.web import COUNTERS

_REPORT_INTERVAL_S = 0.05


class Tally:
    """Made in the supervisor, and handed to each worker.

    Workers send their increments down one pipe, and the supervisor alone adds them to shared memory. So a
    total outlives its workers and never falls, and a killed process leaves no lock held and no file behind.
    """

    def __init__(self) -> None:
        self._totals = multiprocessing.RawArray("q", len(COUNTERS))
        reader, self._writer = multiprocessing.Pipe(duplex=False)
        threading.Thread(target=self._add_up, args=(reader.recv,), daemon=True).start()

    def _add_up(self, receive: Callable[[], list[int]]) -> None:
        with suppress(EOFError):
            while True:
                for index, increment in enumerate(receive()):
                    self._totals[index] += increment

    async def totals(self) -> dict[str, int]:
        await asyncio.sleep(2 * _REPORT_INTERVAL_S)  # for the reports of what was answered just before
        return dict(zip(COUNTERS, self._totals, strict=True))

    @asynccontextmanager
    async def reporting(self, read: Callable[[], Mapping[str, int]]) -> AsyncIterator[None]:
        stopping = threading.Event()
        reporter = threading.Thread(target=self._report, args=(read, stopping), daemon=True)
        reporter.start()
        try:
            yield
        finally:
            stopping.set()
            await asyncio.to_thread(reporter.join, 1)

    def _report(self, read: Callable[[], Mapping[str, int]], stopping: threading.Event) -> None:
        reported: Mapping[str, int] = dict.fromkeys(COUNTERS, 0)
        is_last = False
        with suppress(BrokenPipeError):  # the supervisor is gone, and this worker is about to follow
            while not is_last:
                is_last = stopping.wait(_REPORT_INTERVAL_S)
                if (counts := read()) != reported:
                    # One write of well under 512 bytes, which a pipe keeps whole.
                    self._writer.send([counts[name] - reported[name] for name in COUNTERS])
                    reported = counts
