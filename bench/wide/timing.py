"""Times a sync or async call."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from bench.harness import Stage
from tests.library.drivers import done

new_key = itertools.count(1).__next__


class Cost(NamedTuple):
    """Of one call. CPU time is this process's, and so means something on a busy machine too."""

    us: float
    cpu_us: float


async def cost(call: Callable[[], object], seconds: float = 0.15, *, warm_up: int = 1) -> Cost:
    for _ in range(warm_up):
        await done(call())
    calls, started_s, cpu_started_s = 0, time.perf_counter(), time.process_time()
    while not calls or time.perf_counter() - started_s < seconds:
        await done(call())
        calls += 1
    return Cost(
        (time.perf_counter() - started_s) / calls * 1e6, (time.process_time() - cpu_started_s) / calls * 1e6
    )


@contextlib.contextmanager
def database(stage: Stage, kind: str) -> Iterator[str]:
    """The URL of an empty "sqlite" or "postgres" database."""
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/bench.db"
    else:
        with stage.postgres.database() as url:
            yield url
