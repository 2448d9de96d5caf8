"""A call to a provider and a transaction, as steps and as the same DBOS workflow, on one PostgreSQL."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial

from bench.apps.steps import BUILDERS
from bench.harness import Stage, Suite
from bench.transfers import TransferServer, create_books, read_books
from tests.support.processes import Process


@contextlib.contextmanager
def operation(name: str, stage: Stage) -> Iterator[TransferServer]:
    with stage.postgres.database() as url:
        create_books(url, stage.settings.accounts)
        with Process([sys.executable, "-m", "bench.apps.steps", name, "{port}", url]) as process:
            yield TransferServer(process, stage.settings, partial(read_books, url))


SUITE = Suite(
    contestants={name: partial(operation, name) for name in BUILDERS},
    loads=["spread", "replay", "one-connection"],
    baselines=["dbos-steps"],
)
