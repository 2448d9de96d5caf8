"""Medians and ratios of a suite's measurements, as tables and as JSON."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import statistics
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import psutil

from bench.harness import Measurement, Results, Stage, Suite
from tests.support.postgres import query


def summarise(suite: Suite, results: Results) -> dict:
    loads = {}
    for load in suite.loads:
        rounds = {name: [] for name in suite.contestants}
        for measurement in results.measurements:
            if measurement.load == load:
                rounds[measurement.contestant].append(measurement)
        rows = {name: _summarise_rounds(measured) for name, measured in rounds.items() if measured}
        baselines = {name: rows[name]["per_second"] for name in suite.baselines if name in rows}
        for contestant, row in rows.items():
            row["ratio_to"] = {name: row["per_second"] / rate for name, rate in baselines.items() if rate}
            if suite.controls:
                control = rounds.get(suite.controls.get(contestant), ())
                pairs = zip(map(_rate, rounds[contestant]), map(_rate, control), strict=False)
                row["ratio_to"]["control"] = _median(own / its for own, its in pairs if its)
        if rows:
            loads[load] = rows
    measurements = [dataclasses.asdict(measurement) for measurement in results.measurements]
    return {"loads": loads, "failures": results.failures, "measurements": measurements}


def show(suite_name: str, summary: dict) -> None:
    for load, rows in summary["loads"].items():
        baselines = list(next(iter(rows.values()))["ratio_to"])
        table = [[f"{suite_name}: {load}", "correct/s", "range", *(f"/{name}" for name in baselines)]]
        table[0] += ["p50 ms", "p99 ms", "server CPU us", "store CPU us", "peak MB", "wrong"]
        for name, row in rows.items():
            table.append(
                [
                    name,
                    _number(row["per_second"]),
                    f"{_number(row['lowest_per_second'])}-{_number(row['highest_per_second'])}",
                    *(_number(row["ratio_to"][baseline], 2) for baseline in baselines),
                    *(_number(row[column], 2) for column in ("p50_ms", "p99_ms")),
                    *(_number(row[column]) for column in ("server_cpu_us", "store_cpu_us", "peak_rss_mb")),
                    ", ".join(f"{kind}: {count}" for kind, count in row["wrong"].items()) or "0",
                ]
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        print()
        for name, *cells in table:
            print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True), sep="  ")
    print()
    for name, failure in summary["failures"].items():
        print(f"FAILED {name}: {failure}")


def save(path: Path, stage: Stage, summaries: dict[str, dict]) -> None:
    durability = "SELECT name, setting FROM pg_settings WHERE name = ANY(%s)"
    document = {
        "settings": dataclasses.asdict(stage.settings),
        "machine": {
            "platform": platform.platform(),
            "cores": os.cpu_count(),
            "memory_bytes": psutil.virtual_memory().total,
            "python": platform.python_version(),
        },
        "postgres": dict(
            query(stage.postgres.url, durability, [["server_version", "fsync", "synchronous_commit"]])
        ),
        "packages": {found.name: found.version for found in importlib.metadata.distributions()},
        "suites": summaries,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=2) + "\n")


def _summarise_rounds(rounds: list[Measurement]) -> dict:
    rates = list(map(_rate, rounds))
    answered = [m for m in rounds if m.sample.correct]
    return {
        "per_second": statistics.median(rates),
        "lowest_per_second": min(rates),
        "highest_per_second": max(rates),
        "p50_ms": _median(m.sample.p50_ms for m in rounds),
        "p99_ms": _median(m.sample.p99_ms for m in rounds),
        "server_cpu_us": _median(m.server_cpu_seconds / m.sample.correct * 1e6 for m in answered),
        "store_cpu_us": _median(
            m.store_cpu_seconds and m.store_cpu_seconds / m.sample.correct * 1e6 for m in answered
        ),
        "peak_rss_mb": max(m.peak_rss_bytes for m in rounds) / 1e6,
        "wrong": dict(sum((Counter(m.sample.wrong) for m in rounds), Counter())),
    }


def _rate(measurement: Measurement) -> float:
    return measurement.sample.correct / measurement.sample.seconds


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _number(value: float | None, decimals: int = 0) -> str:
    return "-" if value is None else f"{value:,.{decimals}f}"
