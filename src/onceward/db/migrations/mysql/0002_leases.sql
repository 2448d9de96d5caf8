-- One row for each record that is pending or parked, made and removed in the same commits.
CREATE TABLE IF NOT EXISTS onceward_leases (
    scope varbinary(1020) NOT NULL,
    operation varbinary(512) NOT NULL,
    idempotency_key varbinary(1020) NOT NULL,
    nonce varbinary(64) NOT NULL,
    -- The fence: new for each attempt, and a condition of each of its writes. NULL between attempts.
    holder varbinary(64),
    -- Rises with each write, so that nobody resolves an operation from a stale view of it.
    revision bigint NOT NULL,
    -- When the holder's lease ends or, without a holder, when a completer may try. NULL while parked.
    due_at_ms bigint,
    completer_runs bigint NOT NULL,
    -- NULL for a route, which only its client can run again.
    payload longblob,
    journal longblob NOT NULL,
    -- Until when the call that the journal leaves open is safe to repeat.
    repeat_until_ms bigint NOT NULL,
    parked_reason varbinary(64),
    last_error varbinary(1020),
    retention_ms bigint NOT NULL,
    started_at_ms bigint NOT NULL,
    PRIMARY KEY (scope, operation, idempotency_key),
    KEY onceward_leases_due (due_at_ms)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;
