"""A worker's memory over a million requests: `python -m bench.memory`, in the tests' environment."""

import contextlib
import itertools
import sys
import tempfile

import click

from bench.harness import Settings, Stage
from bench.service import serving
from bench.transfers import TransferServer
from tests.support import programs

LIMIT_MB = 150
# SQLite's page caches and the allocator's arenas fill early, so growth is counted from here.
SETTLED_AT_SHARE = 0.2
GROWTH_LIMIT_MB = 2
LOADS = ("spread", "hot", "spread", "replay")
STEP_SECONDS = 1
REPORTS = 10


@click.command(context_settings={"show_default": True})
@click.option("--requests", type=click.IntRange(min=1), default=1_000_000, help="How many to have answered.")
@click.option("--accounts", type=click.IntRange(min=2), default=Settings.accounts, help="Accounts to open.")
@click.option("--db", type=click.Choice(["postgres", "sqlite"]), default="postgres")
def main(requests: int, accounts: int, db: str) -> None:
    """Load one worker of the transfer service. Exits with 1 if it is too large, grows or answers wrongly."""
    if programs.main(["wrk", "postgres"] if db == "postgres" else ["wrk"]):
        sys.exit(1)
    with Stage(Settings(accounts=accounts)) as stage, contextlib.ExitStack() as stack:
        if db == "postgres":
            url = stack.enter_context(stage.postgres.database())
        else:
            url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/bench.db"
        server = stack.enter_context(serving(url, stage.settings))
        sizes_mb = _drive(server, requests)
        server.verify()
    settled_mb = next(size for answered, size in sizes_mb if answered >= requests * SETTLED_AT_SHARE)
    largest_mb, growth_mb = max(size for _, size in sizes_mb), sizes_mb[-1][1] - settled_mb
    click.echo(f"Largest: {largest_mb:.1f} MB (limit {LIMIT_MB}).")
    click.echo(f"Growth after the first fifth: {growth_mb:.1f} MB (limit {GROWTH_LIMIT_MB}).")
    sys.exit(0 if largest_mb < LIMIT_MB and growth_mb < GROWTH_LIMIT_MB else 1)


def _drive(server: TransferServer, requests: int) -> list[tuple[int, float]]:
    """The worker's resident size after each step, with the number of requests answered by then."""
    (worker,) = server.processes()
    sizes_mb, answered, reported = [], 0, 0
    loads = itertools.cycle(LOADS)
    while answered < requests:
        sample = server.measure(next(loads), STEP_SECONDS)
        if sample.wrong:
            raise click.ClickException(f"Wrong answers: {sample.wrong}")
        answered += sample.correct
        sizes_mb.append((answered, worker.memory_info().rss / 1e6))
        if answered * REPORTS // requests > reported:
            reported = answered * REPORTS // requests
            click.echo(f"{answered:>12,} requests  {sizes_mb[-1][1]:6.1f} MB")
    return sizes_mb


if __name__ == "__main__":
    main()
