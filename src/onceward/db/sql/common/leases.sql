-- name: add_record
INSERT INTO onceward_records (scope, operation, idempotency_key, state, fingerprint)
VALUES (:scope, :operation, :key, 'pending', :fingerprint);

-- name: pin
INSERT INTO onceward_records (scope, operation, idempotency_key, state, fingerprint, expires_at_ms)
VALUES (:scope, :operation, :key, 'pending', :fingerprint, {now_ms} + :retention_ms);

-- name: unpin
DELETE FROM onceward_records WHERE scope = :scope AND operation = :operation AND idempotency_key = :key
    AND state = 'pending' AND fingerprint = :fingerprint AND expires_at_ms IS NOT NULL;

-- name: add
INSERT INTO onceward_leases (scope, operation, idempotency_key, nonce, holder, revision, due_at_ms,
    completer_runs, payload, journal, open_call, repeat_until_ms, retention_ms, started_at_ms)
VALUES (:scope, :operation, :key, :nonce, :holder, 0, {now_ms} + :lease_ms,
    0, :payload, :journal, :open_call, 0, :retention_ms, {now_ms});

-- name: select
-- The columns of `Lease`.
SELECT l.scope, l.operation, l.idempotency_key, r.fingerprint, l.retention_ms, l.nonce, l.holder, l.revision,
    l.due_at_ms, l.completer_runs, l.payload, l.journal, l.open_call, l.repeat_until_ms, l.parked_reason,
    l.last_error, l.started_at_ms, {now_ms}
FROM onceward_leases l JOIN onceward_records r
    ON r.scope = l.scope AND r.operation = l.operation AND r.idempotency_key = l.idempotency_key
WHERE;

-- name: is_one
l.scope = :scope AND l.operation = :operation AND l.idempotency_key = :key;

-- name: is_parked
-- Also an operation whose worker died in a call that cannot be repeated, and that nobody has tried since.
(l.due_at_ms IS NULL OR (l.due_at_ms <= {now_ms} AND l.open_call IS NOT NULL AND l.repeat_until_ms <= {now_ms}));

-- name: count_parked
SELECT COUNT(*) FROM onceward_leases l WHERE;

-- name: due
SELECT scope, idempotency_key FROM onceward_leases
WHERE operation = :operation AND due_at_ms <= {now_ms} ORDER BY due_at_ms LIMIT :most;

-- name: take
UPDATE onceward_leases
SET holder = :holder, revision = revision + 1, due_at_ms = {now_ms} + :lease_ms, completer_runs = :completer_runs
WHERE scope = :scope AND operation = :operation AND idempotency_key = :key
    AND nonce = :nonce AND revision = :revision AND parked_reason IS NULL;

-- name: write
UPDATE onceward_leases
SET revision = revision + 1, due_at_ms = {now_ms} + :lease_ms, journal = :journal, open_call = :open_call,
    repeat_until_ms = CASE :repeat WHEN 'as before' THEN repeat_until_ms WHEN 'never' THEN 0
        ELSE {now_ms} + :repeat_for_ms END
WHERE scope = :scope AND operation = :operation AND idempotency_key = :key
    AND nonce = :nonce AND revision = :revision AND parked_reason IS NULL;

-- name: put_down
UPDATE onceward_leases
SET holder = NULL, revision = revision + 1, due_at_ms = {now_ms} + :due_in_ms, completer_runs = :completer_runs,
    journal = :journal, open_call = :open_call, parked_reason = :parked_reason, last_error = :last_error
WHERE scope = :scope AND operation = :operation AND idempotency_key = :key
    AND nonce = :nonce AND revision = :revision;

-- name: let_go
-- For a holder that does not know whether its last write committed.
UPDATE onceward_leases SET holder = NULL, revision = revision + 1, due_at_ms = {now_ms}
WHERE scope = :scope AND operation = :operation AND idempotency_key = :key
    AND holder = :holder AND parked_reason IS NULL;

-- name: park
-- The revision stays, so that a holder that was only slow can still say how its call ended.
UPDATE onceward_leases SET due_at_ms = NULL, parked_reason = :parked_reason
WHERE scope = :scope AND operation = :operation AND idempotency_key = :key
    AND nonce = :nonce AND revision = :revision AND parked_reason IS NULL;

-- name: unpark
UPDATE onceward_leases SET parked_reason = NULL
WHERE scope = :scope AND operation = :operation AND idempotency_key = :key
    AND nonce = :nonce AND revision = :revision AND parked_reason IS NOT NULL;

-- name: set_state
UPDATE onceward_records SET state = :state
WHERE scope = :scope AND operation = :operation AND idempotency_key = :key;

-- name: remove
DELETE FROM onceward_leases
WHERE scope = :scope AND operation = :operation AND idempotency_key = :key
    AND nonce = :nonce AND revision = :revision;

-- name: remove_record
DELETE FROM onceward_records WHERE scope = :scope AND operation = :operation AND idempotency_key = :key;
