"""Whole processes: how soon they start, and how they take more connections."""

import dataclasses
import resource
import subprocess
import sys

from bench import usage
from bench.harness import Stage
from bench.retention import middleware, service
from bench.tables import Table
from bench.wide.timing import database
from tests.support.processes import onceward_serve

CONNECTIONS = (1, 10, 100, 1000)
SECONDS = 2
OPEN_FILES = 4096
# Each beside the import that its user has already paid for.
IMPORTS = {
    "onceward": "asyncio",
    "onceward.web.asgi": "starlette.applications",
    "onceward.web.fastapi": "fastapi",
    "onceward.web.flask": "flask",
    "onceward.sqlalchemy": "sqlalchemy.orm",
    "onceward.client": "httpx",
}


async def start_up(stage: Stage) -> None:
    table = Table("start-up: CPU ms", "with Onceward", "control", "ratio")

    def add(name: str, ours: list[str], control: str) -> None:
        ours_ms, control_ms = _cpu_ms(*ours), _cpu_ms("-c", f"import {control}")
        table.add(f"{name} / {control}", ours_ms, control_ms, ours_ms / control_ms)

    for module, control in IMPORTS.items():
        add(module, ["-c", f"import {control}, {module}"], control)
    add("onceward --help", ["-m", "onceward", "--help"], "click")
    with database(stage, "sqlite") as url, onceward_serve("--db", url) as server:
        ours_ms, control_ms = usage.cpu_seconds(server.family()) * 1000, _cpu_ms("-c", "import uvicorn")
        table.add("serve, to its first answer / uvicorn", ours_ms, control_ms, ours_ms / control_ms)
    table.show()


def _cpu_ms(*arguments: str) -> float:
    def once() -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1000

    return min(once(), once())


async def connections(stage: Stage) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, OPEN_FILES), hard))
    table = Table("connections", "correct/s", "/ at 100", "p99 ms", "server CPU us", "peak MB", "wrong")
    for name, start, kind in [
        ("middleware", middleware, "postgres"),
        ("service", service, "postgres"),
        ("service on SQLite", service, "sqlite"),
    ]:
        rows = {}
        with (
            database(stage, kind) as url,
            start(url, dataclasses.replace(stage.settings, accounts=200)) as server,
        ):
            server.measure("spread", 1)
            for count in CONNECTIONS:
                usage.wait_until_idle(server.processes)
                before_s = usage.cpu_seconds(server.processes())
                sample = server.measure("spread", SECONDS, connections=count)
                cpu_us = (usage.cpu_seconds(server.processes()) - before_s) / max(sample.correct, 1) * 1e6
                peak_mb = usage.peak_rss_bytes(server.processes()) / 1e6
                rows[count] = (
                    sample.correct / sample.seconds,
                    sample.p99_ms,
                    cpu_us,
                    peak_mb,
                    sum(sample.wrong.values()),
                )
            server.verify()
        for count, (per_second, *rest) in rows.items():
            table.add(f"{name}, {count:,}", per_second, per_second / rows[100][0], *rest)
    table.show()
