"""What stored records cost: `python -m bench.retention throughput|storage`, in the tests' environment."""

import contextlib
import dataclasses
import os
import shutil
import statistics
import sys
import tempfile
import time
import uuid
from pathlib import Path

import click
import psycopg

from bench import usage
from bench.harness import Settings
from bench.service import serving
from bench.tables import Table
from bench.transfers import TransferServer, create_books, read_books
from onceward import Answer, Item, Onceward
from tests.support import programs
from tests.support.postgres import Postgres, query
from tests.support.processes import Process

LEAST_SHARE = 0.8
MOST_LATE_GROWTH = 1.25
RESULT_BYTES = 300
DISK_BYTES_PER_RECORD = 1600  # with room for sorting the index, and for the log
DAY_MS = 86_400_000
BATCH = 100
POSITIVE = click.IntRange(min=1)

# Oldest first, as they would have been written. Those that have not expired last an hour or more.
FILL = f"""
INSERT INTO onceward_records
SELECT 'bench', 'http', md5(n::text)::uuid::text, 'completed', %(fingerprint)s, %(result)s,
    ends_ms - {DAY_MS}, ends_ms
FROM (
    SELECT n, %(now_ms)s + n + CASE WHEN n <= %(expired)s THEN -1000 - %(expired)s ELSE 3600000 END AS ends_ms
    FROM (SELECT generate_series(%(first)s::bigint, %(last)s) AS n) serials) records
"""
EXPIRED = """SELECT count(*) FROM onceward_records
WHERE expires_at_ms <= (extract(epoch FROM now()) * 1000)::bigint"""
LOG_BYTES = "SELECT pg_current_wal_insert_lsn() - '0/0'"


@click.group(context_settings={"show_default": True})
def main() -> None:
    if programs.main(["postgres", "wrk"]):
        sys.exit(1)


@main.command()
@click.option("--records", type=POSITIVE, default=10_000_000, help="Live records in the full table.")
@click.option("--expired", type=POSITIVE, default=2_000_000, help="More, which keep the purge at work.")
@click.option("--seconds", type=POSITIVE, default=3, help="Length of each measurement.")
@click.option("--rounds", type=POSITIVE, default=5, help="Measurements behind each median.")
@click.option("--shared-buffers", default="2GB", help="PostgreSQL's cache. Its own default is 128MB.")
def throughput(records: int, expired: int, seconds: int, rounds: int, shared_buffers: str) -> None:
    """Transfers on a full table that is being purged, beside an empty one.

    PostgreSQL logs a whole page the first time that it changes after a checkpoint. Random keys soon change
    every page of the index, so under full load that lasts for a small part of each five minutes. Both states
    are measured. Exits with 1 if the full table gives under 80% between checkpoints.
    """
    needed_bytes = (records + expired) * DISK_BYTES_PER_RECORD
    if shutil.disk_usage(tempfile.gettempdir()).free < needed_bytes:
        raise click.ClickException(f"This needs {needed_bytes / 1e9:.0f} GB free in the temporary folder.")
    settings = Settings(seconds=seconds, rounds=rounds, accounts=1000)
    tuning = {"shared_buffers": shared_buffers, "max_wal_size": "16GB", "checkpoint_timeout": "1h"}
    with Postgres(fsync=True, settings=tuning) as postgres, contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(postgres.database()) for name in ("empty", "full")}
        for url in urls.values():
            with Onceward(url) as once:
                once.migrate()
        fill(urls["full"], records, expired)
        servers = {
            start.__name__: {name: stack.enter_context(start(url, settings)) for name, url in urls.items()}
            for start in (middleware, service)
        }
        shares = [_compare(name, pair, postgres, urls, settings) for name, pair in servers.items()]
        for name, pair in servers.items():
            _compare(f"{name}, just after a checkpoint", pair, postgres, urls, settings, checkpoints=True)
            for server in pair.values():
                server.verify()
    sys.exit(0 if min(shares) >= LEAST_SHARE else 1)


def fill(url: str, records: int, expired: int) -> None:
    """Write most rows without their indexes, then build those as loosely as random keys would have.

    The last twentieth goes through the indexes after a checkpoint, as half a minute of full load would.
    """
    click.echo(f"Writing {records + expired:,} records.", err=True)
    values = {"fingerprint": os.urandom(33), "result": os.urandom(RESULT_BYTES), "expired": expired}
    values |= {"now_ms": time.time_ns() // 1_000_000}
    total = records + expired
    in_bulk = total - records // 20
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("SET maintenance_work_mem = '1GB'")
        connection.execute("ALTER TABLE onceward_records DROP CONSTRAINT onceward_records_pkey")
        connection.execute("DROP INDEX onceward_records_expiry")
        connection.execute(FILL, {**values, "first": 1, "last": in_bulk})
        connection.execute(
            "ALTER TABLE onceward_records ADD PRIMARY KEY (scope, operation, idempotency_key) "
            "WITH (fillfactor = 70)"
        )
        connection.execute("ALTER INDEX onceward_records_pkey RESET (fillfactor)")
        connection.execute("CREATE INDEX onceward_records_expiry ON onceward_records (expires_at_ms)")
        connection.execute("VACUUM ANALYZE onceward_records")
        connection.execute("CHECKPOINT")
        connection.execute(FILL, {**values, "first": in_bulk + 1, "last": total})


@contextlib.contextmanager
def middleware(url: str, settings: Settings):
    create_books(url, settings.accounts)
    with Process([sys.executable, "-m", "bench.apps.asgi", "onceward-middleware", "{port}", url]) as process:
        # It shares its table and its scope with the service, so it needs other keys.
        yield TransferServer(process, settings, lambda: read_books(url), first_serial=10**9)


def service(url: str, settings: Settings):
    return serving(url, settings)


@dataclasses.dataclass
class Round:
    per_second: float
    server_cpu_us: float
    store_cpu_us: float
    log_bytes: float
    purged: float


def _compare(
    title: str,
    servers: dict[str, TransferServer],
    postgres: Postgres,
    urls: dict[str, str],
    settings: Settings,
    *,
    checkpoints: bool = False,
) -> float:
    rounds: dict[str, list[Round]] = {name: [] for name in urls}
    for server in servers.values():
        server.measure("spread", settings.warm_up_seconds)
    for number in range(settings.rounds):
        query(urls["empty"], "TRUNCATE onceward_records")
        if checkpoints:
            query(postgres.url, "CHECKPOINT")
        for name in sorted(urls, reverse=bool(number % 2)):
            rounds[name].append(_measure(servers[name], postgres, urls[name], settings.seconds))
    if not query(urls["full"], EXPIRED)[0][0]:
        raise click.ClickException("The purge ran out of work. Raise --expired.")
    table = Table(title, "correct/s", "server CPU us", "store CPU us", "log bytes", "purged/request")
    for name, measured in rounds.items():
        table.add(name, *map(statistics.median, zip(*map(dataclasses.astuple, measured), strict=True)))
    table.show()
    shares = [full.per_second / empty.per_second for empty, full in zip(*rounds.values(), strict=True)]
    click.echo(f"full / empty: {statistics.median(shares):.2f} ({min(shares):.2f}-{max(shares):.2f})")
    return statistics.median(shares)


def _measure(server: TransferServer, postgres: Postgres, url: str, seconds: int) -> Round:
    def cpu_us() -> list[float]:
        return [usage.cpu_seconds(each) * 1e6 for each in (server.processes(), postgres.process.family())]

    def progress() -> list[float]:
        return [float(query(url, LOG_BYTES)[0][0]), -query(url, EXPIRED)[0][0]]

    progress_before, cpu_before = progress(), cpu_us()
    sample = server.measure("spread", seconds)
    after = cpu_us() + progress()
    if sample.wrong or not sample.correct:
        raise click.ClickException(f"{sample.correct} correct answers, and these wrong: {sample.wrong}")
    usage.wait_until_idle(server.processes)
    costs = [
        (end - begin) / sample.correct for begin, end in zip(cpu_before + progress_before, after, strict=True)
    ]
    return Round(sample.correct / sample.seconds, *costs)


@main.command()
@click.option("--seconds", type=click.IntRange(min=12), default=90, help="Length of the run.")
@click.option("--rate", type=POSITIVE, default=1000, help="New keys a second, on each database.")
@click.option("--retention", type=POSITIVE, default=5, help="In seconds.")
def storage(seconds: int, rate: int, retention: int) -> None:
    """Sizes under a steady load, with nobody calling purge(). Exits with 1 if they still grow at the end."""
    # Retention is seconds instead of a day, so autovacuum has to wake sooner too.
    with Postgres(settings={"autovacuum_naptime": "1s"}) as postgres, tempfile.TemporaryDirectory() as folder:
        size = "SELECT pg_total_relation_size('onceward_records')"
        table = Table("seconds", "keys written", "PostgreSQL MB", "SQLite MB")
        sizes_mb = []
        for elapsed_s, written in _steady_load(
            [postgres.url, f"sqlite:///{folder}/bench.db"], seconds, rate, retention
        ):
            files_bytes = sum(path.stat().st_size for path in Path(folder).iterdir())
            sizes_mb.append((query(postgres.url, size)[0][0] / 1e6, files_bytes / 1e6))
            table.add(f"{elapsed_s:.0f}", written, *sizes_mb[-1])
    table.show()
    half = len(sizes_mb) // 2
    growth = [max(sizes[half:]) / max(sizes[:half]) for sizes in zip(*sizes_mb, strict=True)]
    click.echo("Largest in the second half / in the first: PostgreSQL {:.2f}, SQLite {:.2f}".format(*growth))
    sys.exit(0 if max(growth) <= MOST_LATE_GROWTH else 1)


def _steady_load(urls: list[str], seconds: int, rate: int, retention: int):
    """Pauses twelve times, giving the seconds passed and the keys written."""
    answer = Answer(201, [], os.urandom(RESULT_BYTES))
    with contextlib.ExitStack() as stack:
        instances = [stack.enter_context(Onceward(url, retention=retention)) for url in urls]
        for once in instances:
            once.migrate()
        started_s, written = time.monotonic(), 0
        for twelfth in range(1, 13):
            while written < rate * seconds * twelfth / 12:
                time.sleep(max(started_s + written / rate - time.monotonic(), 0))
                items = [Item(scope="bench", operation="http", key=str(uuid.uuid4())) for _ in range(BATCH)]
                for once in instances:
                    for result in once.run_batch(lambda conn, due: [answer] * len(due), items):
                        if isinstance(result, Exception):
                            raise result
                written += BATCH
            yield time.monotonic() - started_s, written


if __name__ == "__main__":
    main()
