-- name: table
onceward_records;

-- name: slice
SELECT scope, operation, idempotency_key, state, completed_at_ms, expires_at_ms, length(result) AS result_bytes,
    CASE WHEN expires_at_ms <= {now_ms} THEN 'expired' WHEN state = 'pending' THEN 'in-flight' ELSE state END
        AS shown_state;

-- name: within_scope
scope = :scope;

-- name: within_operation
operation = :operation;

-- name: within_key
idempotency_key = :key;

-- name: after_scope
(scope, operation, idempotency_key) > (:last_scope, :last_operation, :last_key);

-- name: after_operation
(operation, idempotency_key) > (:last_operation, :last_key);

-- name: after_key
idempotency_key > :last_key;

-- name: stored
SELECT state, result FROM onceward_records
WHERE scope = :scope AND operation = :operation AND idempotency_key = :key;

-- name: erase
UPDATE onceward_records SET state = 'erased', result = NULL
WHERE scope = :scope AND operation = :operation AND idempotency_key BETWEEN :first AND :last
    AND state = 'completed';
