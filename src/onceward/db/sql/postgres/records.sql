-- name: hold_none
SELECT WHERE onceward_begin_v1(:claim_timeout_ms, :lock_timeout_ms) IS NULL;

-- name: hold_one
SELECT WHERE onceward_hold_v1(:scope, :operation, :key, :claim_timeout_ms, :lock_timeout_ms) <> 'free';

-- name: claim_none
SELECT * FROM onceward_claim_v1(
    CAST(ARRAY[] AS text[]), CAST(ARRAY[] AS text[]), CAST(ARRAY[] AS text[]),
    CAST(:claim_timeout_ms AS bigint), CAST(:lock_timeout_ms AS bigint));

-- name: claim_one
SELECT * FROM onceward_claim_v1(
    ARRAY[CAST(:scope AS text)], ARRAY[CAST(:operation AS text)], ARRAY[CAST(:key AS text)],
    CAST(:claim_timeout_ms AS bigint), CAST(:lock_timeout_ms AS bigint));

-- name: claim_many
SELECT * FROM onceward_claim_v1(
    CAST(:scopes AS text[]), CAST(:operations AS text[]), CAST(:keys AS text[]),
    CAST(:claim_timeout_ms AS bigint), CAST(:lock_timeout_ms AS bigint));

-- name: record_one
INSERT INTO onceward_records
    (scope, operation, idempotency_key, state, fingerprint, result, completed_at_ms, expires_at_ms)
SELECT CAST(:scope AS text), CAST(:operation AS text), CAST(:key AS text), 'completed',
    CAST(:fingerprint AS bytea), CAST(:result AS bytea), {now_ms}, {now_ms} + CAST(:retention_ms AS bigint)
WHERE current_setting('onceward.claim', true) <> '' OR onceward_require_claim_v1();

-- name: record_many
INSERT INTO onceward_records
    (scope, operation, idempotency_key, state, fingerprint, result, completed_at_ms, expires_at_ms)
SELECT scope, operation, key, 'completed', fingerprint, result, {now_ms}, {now_ms} + retention_ms
FROM (
    SELECT unnest(CAST(:scope AS text[])), unnest(CAST(:operation AS text[])), unnest(CAST(:key AS text[])),
        unnest(CAST(:fingerprint AS bytea[])), unnest(CAST(:result AS bytea[])), unnest(CAST(:retention_ms AS bigint[]))
) AS new (scope, operation, key, fingerprint, result, retention_ms)
WHERE (SELECT onceward_require_claim_v1());

-- name: record_none
SELECT WHERE NOT onceward_require_claim_v1();

-- name: purge_settings
-- A lost purge is harmless, so its commit need not wait for the disk or the standby.
SELECT set_config('synchronous_commit', 'off', true), set_config('enable_seqscan', 'off', true),
    set_config('enable_bitmapscan', 'off', true), set_config('lock_timeout', '1000', true),
    set_config('idle_in_transaction_session_timeout', '5000', true);

-- name: purge
DELETE FROM onceward_records WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM onceward_records WHERE expires_at_ms <= {now_ms}
    ORDER BY expires_at_ms LIMIT :most FOR UPDATE SKIP LOCKED));

-- name: await_standby
-- It fails on a standby, which may show a commit that the synchronous one lacks.
SELECT setval('onceward_standby_barrier', 1)
WHERE current_setting('synchronous_standby_names') <> '' OR pg_is_in_recovery();

-- name: wrote
-- Writing a table takes this lock, and rolling back to a savepoint gives it up. Locking a row does not take it.
SELECT 1 FROM pg_catalog.pg_locks l JOIN pg_catalog.pg_class c ON c.oid = l.relation
WHERE txid_current_if_assigned() IS NOT NULL AND l.pid = pg_backend_pid()
    AND l.mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
    AND c.relkind IN ('r', 'p', 'f') AND c.relname <> 'onceward_records'
LIMIT 1;

-- name: run_alone_timeout
SET LOCAL lock_timeout = 1000;

-- name: run_alone
LOCK TABLE onceward_turnstile IN EXCLUSIVE MODE;
