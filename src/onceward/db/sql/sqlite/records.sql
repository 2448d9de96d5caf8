-- name: look_up
SELECT wanted.key, r.state, r.fingerprint, r.result, r.completed_at_ms, r.expires_at_ms,
    r.expires_at_ms <= {now_ms}
FROM json_each(:identities) AS wanted CROSS JOIN onceward_records AS r
WHERE r.scope = json_extract(wanted.value, '$[0]') AND r.operation = json_extract(wanted.value, '$[1]')
    AND r.idempotency_key = json_extract(wanted.value, '$[2]');

-- name: record
INSERT INTO onceward_records
    (scope, operation, idempotency_key, state, fingerprint, result, completed_at_ms, expires_at_ms)
VALUES (:scope, :operation, :key, 'completed', :fingerprint, :result, {now_ms}, {now_ms} + :retention_ms);

-- name: purge
DELETE FROM onceward_records WHERE rowid IN (
    SELECT rowid FROM onceward_records WHERE expires_at_ms <= {now_ms} ORDER BY expires_at_ms LIMIT :most);
