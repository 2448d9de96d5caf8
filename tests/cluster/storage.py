"""Measures the space that records take in PostgreSQL: python -m tests.cluster.storage"""

import os
import uuid

from onceward import Answer, Item, Onceward
from tests.support.postgres import Postgres, query

RECORDS = 100_000
BATCH = 500
SIZES = """SELECT pg_table_size('onceward_records'), pg_indexes_size('onceward_records'), count(*)
FROM onceward_records"""


def response(size_bytes):
    body = os.urandom(size_bytes // 2).hex().encode()  # which PostgreSQL cannot compress
    headers = [("content-type", "application/json"), ("content-length", str(size_bytes))]
    return Answer(201, [*headers, ("location", f"/transfers/{uuid.uuid4()}")], body)


def measure(url, size_bytes):
    def work(conn, items):
        return [response(size_bytes) if size_bytes else None for _ in items]

    with Onceward(url) as once:
        once.migrate()
        for _ in range(RECORDS // BATCH):
            scopes = (f"tenant-{number % 100:05}" for number in range(BATCH))
            once.run_batch(work, [Item(scope=s, operation="http", key=str(uuid.uuid4())) for s in scopes])
    ((table, indexes, count),) = query(url, SIZES)
    print(
        f"body {size_bytes:4} B: table {table / count:.0f} MB, indexes {indexes / count:.0f} MB per million"
    )


if __name__ == "__main__":
    with Postgres() as server:
        for size in (0, 200, 1000):
            with server.database() as database_url:
                measure(database_url, size)
