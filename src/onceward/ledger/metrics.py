"""The library's counters and gauges, in the Prometheus text format."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext

from onceward import AsyncOnceward
from onceward.ledger.tally import Tally
from onceward.web import COUNTERS, GAUGES

log = logging.getLogger("onceward")

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_GAUGES = {**GAUGES, "database_up": "1 if the other gauges could be read from the database, otherwise 0."}
_GAUGES_FRESH_S = 2
_GAUGES_TIMEOUT_S = 3


class Metrics:
    def __init__(self, once: AsyncOnceward, tally: Tally | None) -> None:
        """`tally` is for a server of several workers."""
        self._once, self._tally = once, tally
        self._reading = asyncio.Lock()
        self._gauges: Mapping[str, float] = {}
        self._fresh_until_s = -math.inf

    def running(self) -> AbstractAsyncContextManager[None]:
        return self._tally.reporting(lambda: self._once.counts) if self._tally else nullcontext()

    async def text(self) -> str:
        gauges = await self._recent_gauges()
        counts = await self._tally.totals() if self._tally else self._once.counts
        return "".join(
            [_family(f"{name}_total", "counter", COUNTERS[name], value) for name, value in counts.items()]
            + [_family(name, "gauge", _GAUGES[name], value) for name, value in gauges.items()]
        )

    async def _recent_gauges(self) -> Mapping[str, float]:
        """Anyone may scrape, so scrapes share one reading, and a failed one too."""
        async with self._reading:
            if time.monotonic() >= self._fresh_until_s:
                self._gauges = await self._read_gauges()
                self._fresh_until_s = time.monotonic() + _GAUGES_FRESH_S
            return self._gauges

    async def _read_gauges(self) -> Mapping[str, float]:
        try:
            async with asyncio.timeout(_GAUGES_TIMEOUT_S):
                return {**await self._once.gauges(), "database_up": 1}
        except Exception as error:
            log.warning("Reading the gauges failed: %s", type(error).__name__)
            return {"database_up": 0}


def _family(name: str, kind: str, meaning: str, value: float) -> str:
    name = f"onceward_{name}"
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n{name} {value}\n"
