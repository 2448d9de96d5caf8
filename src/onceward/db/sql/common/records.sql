-- name: delete_expired
-- The addition keeps the planner from the expiry index.
DELETE FROM onceward_records
WHERE scope = :scope AND operation = :operation AND idempotency_key = :key AND expires_at_ms + 0 <= {now_ms};

-- name: purge_lag
SELECT {now_ms} - MIN(expires_at_ms) FROM onceward_records;
