-- name: set_timeouts
SET @onceward_idle_s = @@SESSION.wait_timeout,
    @onceward_row_lock_s = @@SESSION.innodb_lock_wait_timeout,
    @onceward_table_lock_s = @@SESSION.lock_wait_timeout,
    SESSION wait_timeout = :claim_timeout_s,
    SESSION innodb_lock_wait_timeout = :lock_timeout_s,
    SESSION lock_wait_timeout = :lock_timeout_s;

-- name: restore_timeouts
SET SESSION wait_timeout = @onceward_idle_s,
    SESSION innodb_lock_wait_timeout = @onceward_row_lock_s,
    SESSION lock_wait_timeout = @onceward_table_lock_s,
    @onceward_idle_s = NULL, @onceward_row_lock_s = NULL, @onceward_table_lock_s = NULL;

-- name: charsets
SELECT @@SESSION.character_set_client, @@SESSION.character_set_connection;

-- name: session
-- Shaped as a row of look_up, with which it shares a round trip.
SELECT CAST(@onceward_held AS BINARY),
    CAST(/*!80017 @@SESSION.transaction_isolation */ /*M! @@SESSION.tx_isolation */ AS BINARY),
    NULL, NULL, NULL, NULL, NULL, NULL, NULL;

-- name: look_up
SELECT CAST(scope AS BINARY), CAST(operation AS BINARY), CAST(idempotency_key AS BINARY),
    CAST(state AS BINARY), fingerprint, result, completed_at_ms, expires_at_ms, expires_at_ms <= {now_ms}
FROM onceward_records FORCE INDEX (PRIMARY) WHERE;

-- name: identity
(scope = :scope AND operation = :operation AND idempotency_key = :key);

-- name: mark
SAVEPOINT onceward_claimed;

-- name: check_mark
RELEASE SAVEPOINT onceward_claimed;

-- name: record
INSERT INTO onceward_records
    (scope, operation, idempotency_key, state, fingerprint, result, completed_at_ms, expires_at_ms)
VALUES;

-- name: record_row
(:scope, :operation, :key, 'completed', :fingerprint, :result, {now_ms}, {now_ms} + :retention_ms);

-- name: packet_bytes
SELECT @@max_allowed_packet;

-- name: purge
-- The join order and the index are forced, because a scan would wait for the rows that it passes.
DELETE r FROM (
    SELECT scope, operation, idempotency_key FROM onceward_records FORCE INDEX (onceward_records_expiry)
    WHERE expires_at_ms <= {now_ms} ORDER BY expires_at_ms LIMIT :most FOR UPDATE SKIP LOCKED
) AS expired STRAIGHT_JOIN onceward_records AS r FORCE INDEX (PRIMARY)
    ON r.scope = expired.scope AND r.operation = expired.operation
    AND r.idempotency_key = expired.idempotency_key;
