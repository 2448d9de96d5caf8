"""One run: clients work while the faults come one after another, and then the books are read."""

import asyncio
import contextlib
import time
import uuid
from dataclasses import dataclass
from urllib.parse import urlsplit

from tests.cluster.faults.clients import OPENING, Clients
from tests.cluster.faults.nemesis import Nemesis
from tests.cluster.faults.targets import TARGETS, Worker
from tests.support.postgres import query
from tests.support.processes import wait_until

WORKERS = 3
CALLERS = 48
_OPERATIONS_BETWEEN_FAULTS = 50  # at least, which shows that the system recovered from each


@dataclass
class History:
    books: dict
    requests: list[dict]
    operations: int
    worker_output: str


def run(cluster, target_name, *, seed, operations, faults, bug="", report=print) -> History:
    target, database = TARGETS[target_name](), f"faults_{uuid.uuid4().hex[:8]}"

    def primary_url():
        return urlsplit(cluster.primary().url)._replace(path=f"/{database}").geturl()

    cluster.heal()
    query(cluster.primary().url, f"CREATE DATABASE {database}")
    target.set_up(primary_url())
    with contextlib.ExitStack() as stack:
        workers = [Worker(stack, number, target, cluster, database, bug) for number in range(WORKERS)]
        processes = [worker.process.start(wait=False) for worker in workers]
        for process in processes:
            process.wait_ready()
        target.open_accounts(primary_url(), processes[0].url, OPENING)
        clients = Clients([process.port for process in processes], target.credential, seed)
        nemesis, started, stopped = Nemesis(cluster, workers, seed), time.monotonic(), False

        def reach(goal):
            wait_until(lambda: stopped or clients.operations >= goal, timeout_seconds=600, what="progress")

        def do_harm():
            for number, fault in enumerate(faults, 1):
                share = operations * number // (len(faults) + 1)
                reach(max(share, clients.operations + _OPERATIONS_BETWEEN_FAULTS))
                if stopped:
                    return
                report(f"{time.monotonic() - started:6.1f} s  {clients.operations:7} operations  {fault}")
                getattr(nemesis, fault)()
            reach(max(operations, clients.operations + _OPERATIONS_BETWEEN_FAULTS))

        async def both():
            nonlocal stopped
            harm = asyncio.create_task(asyncio.to_thread(do_harm))
            try:
                await clients.run(CALLERS, harm.done)
            finally:
                stopped = True
                await harm

        try:
            asyncio.run(both())
        except Exception as error:
            error.add_note("\n".join(f"--- {each.url}\n{each.output[-3000:]}" for each in processes))
            raise
        output = "\n".join(process.output for process in processes)
    rows = query(primary_url(), target.transfers)
    books = {
        "opening": OPENING,
        "closing": dict(query(primary_url(), target.balances)),
        "transfers": [dict(zip(("id", "from", "to", "amount"), row, strict=True)) for row in rows],
    }
    return History(books, clients.requests, clients.operations, output)
