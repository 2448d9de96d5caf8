import asyncio
import logging
import subprocess
import sys

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from onceward import KeyReused, OutcomeUnknown
from onceward.otel import instrument
from tests.library.drivers import effect

PRIVATE = {"key": "private-key", "scope": "private-caller", "payload": "private-payload"}


class Telemetry:
    def __init__(self, process):
        self.spans, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        traces = TracerProvider(shutdown_on_exit=False)
        traces.add_span_processor(SimpleSpanProcessor(self.spans))
        self.tracer = traces.get_tracer("application")
        meters = MeterProvider([self.reader], shutdown_on_exit=False)
        instrument(process.once, tracer_provider=traces, meter_provider=meters)

    async def metrics(self):
        data = await asyncio.to_thread(self.reader.get_metrics_data)
        found = data.resource_metrics[0].scope_metrics[0].metrics
        assert not any(point.attributes for each in found for point in each.data.data_points)
        return {each.name: each.data.data_points[0].value for each in found}


async def test_spans_and_metrics_tell_what_happened_and_nothing_private(once, caplog):
    caplog.set_level(logging.DEBUG, "onceward")
    telemetry = Telemetry(once)

    async def fails(sql):
        raise ValueError("private-message")

    with telemetry.tracer.start_as_current_span("request") as request:
        with pytest.raises(ValueError):
            await once.run(fails, **PRIVATE)
        for _ in range(2):
            await once.run(effect("paid", "private-result"), **PRIVATE)
        with pytest.raises(KeyReused):
            await once.run(effect("again"), **{**PRIVATE, "payload": "private-other"})

    spans = telemetry.spans.get_finished_spans()[:-1]
    assert {span.parent.span_id for span in spans} == {request.get_span_context().span_id}
    assert [dict(span.attributes) for span in spans] == [
        {"onceward.operation": "pay", "onceward.outcome": outcome, f"onceward.keys.{state}": 1}
        for outcome, state in [
            ("rolled-back", "free"),
            ("nothing-to-do", "free"),  # the look that precedes any reported failure
            ("committed", "free"),
            ("nothing-to-do", "completed"),
            ("nothing-to-do", "mismatched"),
        ]
    ]
    assert "private" not in "".join(span.to_json() for span in spans) + caplog.text
    metrics = await telemetry.metrics()
    assert [metrics[f"onceward.{name}"] for name in ("runs", "replays", "mismatches")] == [1, 1, 1]
    assert metrics["onceward.parked_operations"] == metrics["onceward.purge_lag"] == 0


async def test_a_failed_hook_is_logged_without_its_message(once, caplog):
    async def work(sql):
        once.once.on_commit(lambda: {}[PRIVATE["key"]])

    await once.run(work)
    assert "KeyError" in caplog.text and PRIVATE["key"] not in caplog.text


async def test_gauges_show_what_waits(once):
    async def emits(sql):
        emitted = once.once.outbox.emit("paid", {})
        return emitted if once.sync else await emitted

    await once.run(emits)
    await once.sql("UPDATE onceward_records SET expires_at_ms = completed_at_ms - 5000")
    gauges = await once.gauges()
    assert gauges["outbox_backlog"] == 1 and gauges["parked_events"] == 0
    assert 5 <= gauges["purge_lag_seconds"] < 300


@pytest.mark.databases("postgres")
async def test_an_unknown_commit_is_counted_and_marked(once, database, proxy):
    wire = proxy(database.url)
    remote = await database.process(wire.url)
    telemetry = Telemetry(remote)

    async def work(sql):
        wire.cut_after(b"COMMIT")

    with pytest.raises(OutcomeUnknown):
        await remote.run(work)
    (span,) = telemetry.spans.get_finished_spans()
    assert span.attributes["onceward.outcome"] == "unknown" and not span.status.is_ok
    assert remote.once.counts["unknown_commits"] == 1


def test_importing_the_library_loads_no_extra():
    listing = "import sys, onceward; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", listing], text=True).split())
    assert not loaded & {"opentelemetry", "httpx", "sqlalchemy", "asyncpg", "psycopg", "starlette", "django"}
