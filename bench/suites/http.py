"""One transfer over HTTP: the middleware and the service beside the peers."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial

from bench.apps.asgi import BUILDERS
from bench.harness import Stage, Suite
from bench.service import service
from bench.transfers import LOADS, TransferServer, create_books, read_books
from tests.support.processes import Process


@contextlib.contextmanager
def handler(name: str, stage: Stage) -> Iterator[TransferServer]:
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(stage.postgres.database())
        create_books(url, stage.settings.accounts)
        command = [sys.executable, "-m", "bench.apps.asgi", name, "{port}", url]
        if name.endswith("-redis"):
            command.append(stack.enter_context(stage.fresh_redis()))
        process = stack.enter_context(Process(command))
        yield TransferServer(process, stage.settings, partial(read_books, url), replays=name != "unprotected")


SUITE = Suite(
    contestants={"onceward-service": service, **{name: partial(handler, name) for name in BUILDERS}},
    loads=LOADS,
    baselines=["idemkit-postgres", "unprotected"],
)
