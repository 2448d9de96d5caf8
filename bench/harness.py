"""Runs a suite.

In each round every contestant starts afresh on an empty database, takes each load after a warm-up, is
verified, and stops. So no contestant's background work runs during another's turn. The order rotates
between rounds, to spread the machine's drift evenly.

A ratio near 1 is smaller than that drift. So a control and the contestants that it stands for start together,
and take their rounds in alternation. They start afresh every few rounds, because one process can be a
twentieth faster than the next for as long as it lives. With `slices`, they share each round instead, and
start afresh for each. That gives a steadier ratio, but no latency and no CPU time for the stores.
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
from bench.slices import in_slices
from tests.support.postgres import Postgres, query
from tests.support.redis import Redis

ROUNDS_PER_START = 4


@dataclass(frozen=True)
class Settings:
    seconds: int = 5
    warm_up_seconds: int = 1
    rounds: int = 3
    connections: int = 64
    accounts: int = 10_000
    redis_fsync: str = "everysec"
    slices: bool = False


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
    store_cpu_seconds: float | None
    peak_rss_bytes: int


@dataclass
class Results:
    measurements: list[Measurement] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


def run_suite(suite: Suite, stage: Stage) -> Results:
    results = Results()
    for names, rounds in _starts(suite, stage.settings):
        if not results.failures.keys().isdisjoint(names):
            continue
        print(f"{', '.join(names)}: round {', '.join(map(str, rounds))}", file=sys.stderr)
        try:
            results.measurements += _take_turns(suite, names, rounds, stage)
        except Exception as error:
            traceback.print_exc()
            results.failures |= dict.fromkeys(names, f"{type(error).__name__}: {error}")
    results.measurements = [m for m in results.measurements if m.contestant not in results.failures]
    return results


def _starts(suite: Suite, settings: Settings) -> Iterator[tuple[list[str], range]]:
    """Who starts together, and for which rounds."""
    names, rounds = list(suite.contestants), settings.rounds
    if suite.controls:
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(suite.controls.get(name, name), []).append(name)
        per_start = 1 if settings.slices else ROUNDS_PER_START
        for first in range(1, rounds + 1, per_start):
            these = range(first, min(first + per_start, rounds + 1))
            yield from ((group, these) for group in groups.values())
        return
    for index in range(rounds):
        first = index * len(names) // rounds
        yield from (([name], range(index + 1, index + 2)) for name in names[first:] + names[:first])


def _take_turns(suite: Suite, names: list[str], rounds: range, stage: Stage) -> list[Measurement]:
    measurements = []
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(suite.contestants[name](stage)) for name in names}
        query(stage.postgres.url, "CHECKPOINT")  # or these turns would pay for the last one's writes
        for load in suite.loads:
            order = [name for name in names if running[name].measure(load, stage.settings.warm_up_seconds)]
            for name in order:
                usage.wait_until_idle(running[name].processes)
            for number in rounds:
                for group in [order] if stage.settings.slices else [[name] for name in order]:
                    measurements += _measure({name: running[name] for name in group}, load, number, stage)
                order.reverse()
        for each in running.values():
            each.verify()
    return measurements


def _measure(running: Mapping[str, Running], load: str, round_number: int, stage: Stage) -> list[Measurement]:
    """One round of one contestant, or of several that share it in slices."""
    before = {name: usage.cpu_seconds(each.processes()) for name, each in running.items()}
    samples, store_cpu = _apply(load, list(running.values()), stage)
    measurements = []
    for (name, each), sample in zip(running.items(), samples, strict=True):
        server_cpu = usage.cpu_seconds(each.processes()) - before[name]
        peak = usage.peak_rss_bytes(each.processes())
        measurements.append(Measurement(name, load, round_number, sample, server_cpu, store_cpu, peak))
    for each in running.values():
        usage.wait_until_idle(each.processes)
    return measurements


def _apply(load: str, group: list[Running], stage: Stage) -> tuple[list[Sample], float | None]:
    """Each one's sample, and the stores' CPU time if that is one contestant's."""
    seconds = stage.settings.seconds * len(group)
    loads = [functools.partial(each.measure, load, seconds) for each in group]
    if len(group) > 1:
        wholes = in_slices([each.processes() for each in group], loads)
        return [Sample(each.correct, each.seconds / len(group), each.wrong) for each in wholes], None
    before = usage.cpu_seconds(stage.store_processes())
    samples = [run() for run in loads]
    return samples, usage.cpu_seconds(stage.store_processes()) - before
