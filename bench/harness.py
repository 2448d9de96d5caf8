"""Runs a suite.

In each round every contestant starts afresh on an empty database, takes each load after a warm-up, is
verified, and stops. So no contestant's background work runs during another's turn. The order rotates
between rounds, to spread the machine's drift evenly.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import psutil

from bench import usage
from tests.support.postgres import Postgres, query
from tests.support.redis import Redis


@dataclass(frozen=True)
class Settings:
    seconds: int = 5
    warm_up_seconds: int = 1
    rounds: int = 3
    connections: int = 64
    accounts: int = 10_000
    redis_fsync: str = "everysec"


@dataclass
class Sample:
    """What one load achieved. `wrong` counts every other outcome, by kind."""

    correct: int
    seconds: float
    wrong: dict[str, int] = field(default_factory=dict)
    p50_ms: float | None = None
    p99_ms: float | None = None


class Incorrect(Exception):
    """The database contradicts a contestant's answers, so none of its figures count."""


class Running(Protocol):
    """A contestant that is ready for load."""

    def processes(self) -> list[psutil.Process]:
        """Those whose CPU time and memory are the contestant's. They live through all of its loads."""

    def measure(self, load: str, seconds: int) -> Sample | None:
        """Apply the load for about this long. None when it does not apply to this contestant."""

    def verify(self) -> None:
        """Raise Incorrect unless the database agrees with every answer that was counted."""


class Stage(contextlib.ExitStack):
    """The settings and the data stores of one run."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.redis: Redis | None = None

    @functools.cached_property
    def postgres(self) -> Postgres:
        return self.enter_context(Postgres(fsync=True))

    @contextlib.contextmanager
    def fresh_redis(self) -> Iterator[str]:
        """The URL of an empty Redis with an append-only log."""
        with Redis(appendonly="yes", appendfsync=self.settings.redis_fsync) as self.redis:
            yield self.redis.url

    def store_processes(self) -> list[psutil.Process]:
        return self.postgres.process.family() + (self.redis.process.family() if self.redis else [])


Contestant = Callable[[Stage], contextlib.AbstractContextManager[Running]]


@dataclass(frozen=True)
class Suite:
    contestants: Mapping[str, Contestant]
    loads: Sequence[str]
    baselines: Sequence[str]  # every contestant's throughput is also given as a ratio to each of these
    controls: Mapping[str, str] = field(default_factory=dict)  # or to the one named for it here


@dataclass
class Measurement:
    contestant: str
    load: str
    round: int
    sample: Sample
    server_cpu_seconds: float
    store_cpu_seconds: float
    peak_rss_bytes: int


@dataclass
class Results:
    measurements: list[Measurement] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


def run_suite(suite: Suite, stage: Stage) -> Results:
    results = Results()
    names = list(suite.contestants)
    for round_index in range(stage.settings.rounds):
        first = round_index * len(names) // stage.settings.rounds
        for name in names[first:] + names[:first]:
            if name in results.failures:
                continue
            print(f"round {round_index + 1} of {stage.settings.rounds}: {name}", file=sys.stderr)
            try:
                results.measurements += _take_turn(suite, name, round_index + 1, stage)
            except Exception as error:
                traceback.print_exc()
                results.failures[name] = f"{type(error).__name__}: {error}"
    results.measurements = [m for m in results.measurements if m.contestant not in results.failures]
    return results


def _take_turn(suite: Suite, name: str, round_number: int, stage: Stage) -> list[Measurement]:
    measurements = []
    with suite.contestants[name](stage) as running:
        query(stage.postgres.url, "CHECKPOINT")  # or this turn would pay for the last one's writes
        for load in suite.loads:
            if running.measure(load, stage.settings.warm_up_seconds) is None:
                continue
            usage.wait_until_idle(running.processes)
            server_before = usage.cpu_seconds(running.processes())
            store_before = usage.cpu_seconds(stage.store_processes())
            sample = running.measure(load, stage.settings.seconds)
            server_cpu = usage.cpu_seconds(running.processes()) - server_before
            store_cpu = usage.cpu_seconds(stage.store_processes()) - store_before
            peak = usage.peak_rss_bytes(running.processes())
            measurements.append(Measurement(name, load, round_number, sample, server_cpu, store_cpu, peak))
            usage.wait_until_idle(running.processes)
        running.verify()
    return measurements
