-- name: start
SELECT set_config('idle_in_transaction_session_timeout', CAST(:claim_timeout_ms AS text), true),
    set_config('lock_timeout', CAST(:lock_timeout_ms AS text), true),
    set_config('onceward.claim', 'index', true), current_setting('transaction_isolation');

-- name: run_beside_others
LOCK TABLE onceward_turnstile IN ROW SHARE MODE;

-- name: run_alone_timeout
SET LOCAL lock_timeout = 1000;

-- name: run_alone
LOCK TABLE onceward_turnstile IN EXCLUSIVE MODE;

-- name: swap_settings
-- Gives the old values. Without the third, a plan cached while the table was empty would go on scanning it.
SELECT current_setting('lock_timeout'), current_setting('statement_timeout'), current_setting('enable_seqscan'),
    COALESCE(current_setting('synchronous_standby_names', true), '') <> '',
    set_config('lock_timeout', CAST(:lock AS text), true),
    set_config('statement_timeout', CAST(:statement AS text), true),
    set_config('enable_seqscan', CAST(:scan AS text), true);

-- name: look_up
SELECT scope, operation, idempotency_key, state, fingerprint, result, completed_at_ms, expires_at_ms,
    expires_at_ms <= {now_ms}
FROM onceward_records WHERE;

-- name: identity
(scope = :scope AND operation = :operation AND idempotency_key = :key);

-- name: insert
INSERT INTO onceward_records (scope, operation, idempotency_key, state, fingerprint) VALUES;

-- name: insert_row
(:scope, :operation, :key, 'pending', '');

-- name: insert_end
ON CONFLICT (scope, operation, idempotency_key) DO NOTHING RETURNING scope, operation, idempotency_key;

-- name: delete
DELETE FROM onceward_records WHERE;

-- name: delete_if_expired
-- The addition keeps the planner from the expiry index.
DELETE FROM onceward_records WHERE expires_at_ms + 0 <= {now_ms} AND;

-- name: still_claiming
-- The setting lasts only as long as the transaction that made it.
SELECT 1 WHERE current_setting('onceward.claim', true) <> '';

-- name: record
INSERT INTO onceward_records
    (scope, operation, idempotency_key, state, fingerprint, result, completed_at_ms, expires_at_ms)
VALUES;

-- name: record_row
(:scope, :operation, :key, 'completed', :fingerprint, :result,
    {now_ms}, {now_ms} + CAST(:retention_ms AS bigint));

-- name: expired
SELECT scope, operation, idempotency_key FROM onceward_records
WHERE expires_at_ms <= {now_ms} ORDER BY expires_at_ms LIMIT :most;

-- name: await_standby
SELECT setval('onceward_standby_barrier', 1)
WHERE COALESCE(current_setting('synchronous_standby_names', true), '') <> '';

-- name: wrote
-- A write takes this lock on Citus's coordinator too, although the transaction may have no id there.
SELECT 1 FROM pg_catalog.pg_locks l JOIN pg_catalog.pg_class c ON c.oid = l.relation
WHERE l.pid = pg_backend_pid() AND l.mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
    AND c.relkind IN ('r', 'p', 'f') AND c.relname <> 'onceward_records'
LIMIT 1;
