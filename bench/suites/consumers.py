"""Messages that each write one row, new or redelivered, with every commit flushed to disk."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial

import httpx
import psutil

from bench.apps.consumers import BUILDERS
from bench.harness import Incorrect, Sample, Stage, Suite
from tests.support.postgres import query
from tests.support.processes import Process

TIMEOUT_SECONDS = 60


class Consumer:
    def __init__(self, process: Process, url: str, *, protected: bool) -> None:
        self._process, self._url, self._protected = process, url, protected
        self._handled = 0

    def processes(self) -> list[psutil.Process]:
        return self._process.family()

    def measure(self, load: str, seconds: int) -> Sample | None:
        if load == "new":
            sample = self._run(seconds, first=self._handled, cycle=0)
            self._handled += sample.correct
            return sample
        if not self._protected:
            return None
        if not self._handled:
            self.measure("new", seconds)
        return self._run(seconds, first=0, cycle=self._handled)

    def _run(self, seconds: int, **plan: int) -> Sample:
        url, plan = f"{self._process.url}/run", {"seconds": seconds, **plan}
        answer = httpx.post(url, json=plan, timeout=seconds + TIMEOUT_SECONDS, trust_env=False)
        result = answer.raise_for_status().json()
        return Sample(result["handled"], result["seconds"])

    def verify(self) -> None:
        ((rows, distinct),) = query(self._url, "SELECT count(*), count(DISTINCT serial) FROM bills")
        if not rows == distinct == self._handled:
            raise Incorrect(f"{self._handled} messages left {rows} bills, {distinct} of them distinct")


@contextlib.contextmanager
def consumer(name: str, stage: Stage) -> Iterator[Consumer]:
    with stage.postgres.database() as url:
        query(url, "CREATE TABLE bills (serial bigint NOT NULL, customer text NOT NULL)")
        with Process([sys.executable, "-m", "bench.apps.consumers", name, "{port}", url]) as process:
            yield Consumer(process, url, protected=name != "unprotected")


SUITE = Suite(
    contestants={name: partial(consumer, name) for name in BUILDERS},
    loads=("new", "redelivered"),
    baselines=["idemkit-postgres", "idemkit-postgres-16"],
)
