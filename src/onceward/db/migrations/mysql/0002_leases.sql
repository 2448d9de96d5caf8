-- One row for each record that is pending or parked, made and removed in the same commits.
CREATE TABLE IF NOT EXISTS onceward_leases (
    scope varchar(255) NOT NULL,
    operation varchar(128) NOT NULL,
    idempotency_key varchar(255) NOT NULL,
    nonce varchar(128) NOT NULL,
    -- The fence: new for each attempt, and a condition of each of its writes. NULL between attempts.
    holder varchar(128),
    -- Rises with each write, so that nobody acts on a stale view of the operation.
    revision bigint NOT NULL,
    -- When the holder's lease ends or, without a holder, when a completer may try. NULL while parked.
    due_at_ms bigint,
    completer_runs bigint NOT NULL,
    -- NULL for a route, which only its client can run again.
    payload longblob,
    journal longblob NOT NULL,
    -- The call that may have been sent and has no recorded result, and until when it is safe to repeat.
    open_call varchar(128),
    repeat_until_ms bigint NOT NULL,
    parked_reason varchar(128),
    last_error varchar(128),
    retention_ms bigint NOT NULL,
    started_at_ms bigint NOT NULL,
    PRIMARY KEY (scope, operation, idempotency_key),
    INDEX onceward_leases_due (due_at_ms)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARSET=utf8mb4 /*!80017 COLLATE=utf8mb4_0900_bin */ /*M! COLLATE=utf8mb4_nopad_bin */;
