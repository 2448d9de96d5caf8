"""A plan that PostgreSQL cached while the table was tiny must still suit it when it is large."""

import psycopg
import pytest

from onceward import Onceward

EXPIRED = (
    "INSERT INTO onceward_records SELECT 's', 'o', n::text, 'completed', 'x', '1', 1, 2"
    " FROM generate_series(%s::integer, %s::integer) n"
)
ROWS_READ = (
    "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname ~ '^onceward_records'"
)


def rows_read_by_claim(conn, keys):
    with conn.transaction(force_rollback=True):
        (before,) = conn.execute(ROWS_READ).fetchone()
        names = [["s"] * len(keys), ["o"] * len(keys), list(map(str, keys))]
        conn.execute("SELECT * FROM onceward_claim_v1(%s, %s, %s, 20000, 5000)", names)
        return conn.execute(ROWS_READ).fetchone()[0] - before


@pytest.mark.parametrize("analysed_rows", [0, 1, 500])
def test_claiming_expired_keys_reads_only_their_rows(postgres_url, analysed_rows):
    once = Onceward(postgres_url)
    once.migrate()
    once.close()
    with psycopg.connect(postgres_url, autocommit=True) as conn:
        conn.execute("ALTER TABLE onceward_records SET (autovacuum_enabled = off)")
        conn.execute(EXPIRED, [-analysed_rows, -1])
        conn.execute("UPDATE onceward_records SET expires_at_ms = 9e15")
        conn.execute("VACUUM ANALYZE onceward_records")
        conn.execute(EXPIRED, [0, 0])
        for _ in range(8):
            rows_read_by_claim(conn, [0])
        conn.execute(EXPIRED, [1, 5000])
        assert rows_read_by_claim(conn, range(100)) < 1000
