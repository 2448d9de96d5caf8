"""The service at full load, with and without `--webhook`.

With it, the percentiles are those of the delay from a transfer to its event's arrival. A relay that fell
behind would show a delay that grows with `--seconds`, and events that count as wrong for being late.
"""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator

import httpx
import psutil

from bench.harness import Incorrect, Sample, Stage, Suite
from bench.service import service
from bench.transfers import TransferServer
from tests.support.postgres import query
from tests.support.processes import uvicorn, wait_until

LATE_MS = 1000
DRAIN_TIMEOUT_SECONDS = 600


class Announcing:
    def __init__(self, server: TransferServer, receiver_url: str, database_url: str) -> None:
        self._server, self._receiver_url, self._database_url = server, receiver_url, database_url

    def processes(self) -> list[psutil.Process]:
        return self._server.processes()

    def measure(self, load: str, seconds: int) -> Sample:
        sample = self._server.measure(load, seconds)
        self._wait_for_relay()
        delays = self._ask("/delays")
        late = Counter({"event over 1 s late": sum(delay > LATE_MS for delay in delays)})
        return dataclasses.replace(
            sample,
            wrong=dict(Counter(sample.wrong) + late),
            p50_ms=delays[len(delays) // 2],
            p99_ms=delays[len(delays) * 99 // 100],
        )

    def verify(self) -> None:
        self._server.verify()
        self._wait_for_relay()
        made = [id for (id,) in query(self._database_url, "SELECT id FROM ledger_transfers")]
        if sorted(self._ask("/transfers")) != sorted(made):
            raise Incorrect("the transfers did not each arrive under one event id")

    def _wait_for_relay(self) -> None:
        unsent = "SELECT 1 FROM onceward_outbox WHERE expires_at_ms IS NULL LIMIT 1"
        wait_until(lambda: not query(self._database_url, unsent), timeout_seconds=DRAIN_TIMEOUT_SECONDS)

    def _ask(self, path: str) -> list:
        return httpx.get(self._receiver_url + path, timeout=60, trust_env=False).raise_for_status().json()


@contextlib.contextmanager
def with_webhook(stage: Stage) -> Iterator[Announcing]:
    with (
        uvicorn("bench.apps.receiver:app", "--lifespan", "off") as receiver,
        service(stage, "--webhook", receiver.url) as server,
    ):
        command = server.processes()[0].cmdline()
        yield Announcing(server, receiver.url, command[command.index("--db") + 1])


SUITE = Suite(
    contestants={"service-with-webhook": with_webhook, "service-alone": service},
    loads=("spread", "hot"),
    baselines=["service-alone"],
)
