"""OpenTelemetry traces and metrics. Until `instrument` is called, nothing here is even imported."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from opentelemetry import metrics, trace

from onceward.api import AsyncOnceward, Onceward
from onceward.core.records import Claim, Record
from onceward.core.signals import COUNTERS, GAUGES, Ending

__all__ = ["instrument"]

log = logging.getLogger("onceward")

_GAUGES_FRESH_S = 1.0  # one collection asks for each gauge in turn
_GAUGES_TIMEOUT_S = 5.0


def instrument(
    once: Onceward | AsyncOnceward,
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Report to these providers, or to the global ones."""
    tracer = trace.get_tracer("onceward", tracer_provider=tracer_provider)
    meter = metrics.get_meter("onceward", meter_provider=meter_provider)
    readings = _Readings(once)

    def start() -> _Span:
        readings.notice_loop()
        return _Span(tracer.start_span("onceward.transaction"))

    once._store.start_trace = start
    for name, meaning in COUNTERS.items():
        meter.create_observable_counter(f"onceward.{name}", [partial(readings.count, name)], "", meaning)
    for name, meaning in GAUGES.items():
        unit = "s" if name.endswith("_seconds") else ""
        public = f"onceward.{name.removesuffix('_seconds')}"
        meter.create_observable_gauge(public, [partial(readings.gauge, name)], unit, meaning)


class _Span:
    def __init__(self, span: trace.Span) -> None:
        self._span = span

    def claimed(self, claims: Sequence[Claim], found: Sequence[Record | None]) -> None:
        if claims and self._span.is_recording():
            states = Counter(map(_state, claims, found, strict=True))
            self._span.set_attributes({f"onceward.keys.{state}": count for state, count in states.items()})
            self._span.set_attribute("onceward.operation", claims[0].operation)
            self._span.add_event("claimed")

    def end(self, ending: Ending) -> None:
        self._span.set_attribute("onceward.outcome", ending)
        if ending == "unknown":
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


def _state(claim: Claim, record: Record | None) -> str:
    if record is None:
        return "free"
    return record.state if record.fingerprint in (None, claim.fingerprint) else "mismatched"


class _Readings:
    """Answers the exporter's thread. An async database can be asked only on its own event loop."""

    def __init__(self, once: Onceward | AsyncOnceward) -> None:
        self._once = once
        self._loop: asyncio.AbstractEventLoop | None = None
        self._gauges: Mapping[str, float] = {}
        self._read_at_s = -math.inf
        self.notice_loop()

    def notice_loop(self) -> None:
        if isinstance(self._once, AsyncOnceward):
            self._loop = _running_loop() or self._loop

    def count(self, name: str, _: metrics.CallbackOptions) -> list[metrics.Observation]:
        return [metrics.Observation(self._once.counts[name])]

    def gauge(self, name: str, _: metrics.CallbackOptions) -> list[metrics.Observation]:
        if time.monotonic() - self._read_at_s > _GAUGES_FRESH_S:
            try:
                self._gauges = self._read_gauges()
            except Exception as error:
                log.warning("Reading the gauges failed: %s", type(error).__name__)
                self._gauges = {}
            self._read_at_s = time.monotonic()
        return [metrics.Observation(self._gauges[name])] if self._gauges else []

    def _read_gauges(self) -> Mapping[str, float]:
        if isinstance(self._once, Onceward):
            return self._once.gauges()
        loop = self._loop
        if loop is None or not loop.is_running() or loop is _running_loop():
            return {}
        reading = asyncio.run_coroutine_threadsafe(self._once.gauges(), loop)
        try:
            return reading.result(_GAUGES_TIMEOUT_S)
        finally:
            reading.cancel()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None
