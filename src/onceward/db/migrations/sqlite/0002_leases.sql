-- One row for each record that is pending or parked, made and removed in the same commits.
CREATE TABLE onceward_leases (
    scope TEXT NOT NULL,
    operation TEXT NOT NULL,
    idempotency_key TEXT NOT NULL,
    nonce TEXT NOT NULL,
    -- The fence: new for each attempt, and a condition of each of its writes. NULL between attempts.
    holder TEXT,
    -- Rises with each write, so that nobody acts on a stale view of the operation.
    revision INTEGER NOT NULL,
    -- When the holder's lease ends or, without a holder, when a completer may try. NULL while parked.
    due_at_ms INTEGER,
    completer_runs INTEGER NOT NULL,
    -- NULL for a route, which only its client can run again.
    payload BLOB,
    journal BLOB NOT NULL,
    -- The call that may have been sent and has no recorded result, and until when it is safe to repeat.
    open_call TEXT,
    repeat_until_ms INTEGER NOT NULL,
    parked_reason TEXT,
    last_error TEXT,
    retention_ms INTEGER NOT NULL,
    started_at_ms INTEGER NOT NULL,
    PRIMARY KEY (scope, operation, idempotency_key)
);

CREATE INDEX onceward_leases_due ON onceward_leases (due_at_ms);
