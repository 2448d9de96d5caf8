-- One row for each record that is pending or parked, made and removed in the same commits.
CREATE TABLE onceward_leases (
    scope text COLLATE "C" NOT NULL,
    operation text COLLATE "C" NOT NULL,
    idempotency_key text COLLATE "C" NOT NULL,
    nonce text NOT NULL,
    -- The fence: new for each attempt, and a condition of each of its writes. NULL between attempts.
    holder text,
    -- Rises with each write, so that nobody acts on a stale view of the operation.
    revision bigint NOT NULL,
    -- When the holder's lease ends or, without a holder, when a completer may try. NULL while parked.
    due_at_ms bigint,
    completer_runs bigint NOT NULL,
    -- NULL for a route, which only its client can run again.
    payload bytea,
    journal bytea NOT NULL,
    -- The call that may have been sent and has no recorded result, and until when it is safe to repeat.
    open_call text,
    repeat_until_ms bigint NOT NULL,
    parked_reason text,
    last_error text,
    retention_ms bigint NOT NULL,
    started_at_ms bigint NOT NULL,
    PRIMARY KEY (scope, operation, idempotency_key)
);

CREATE INDEX onceward_leases_due ON onceward_leases (due_at_ms);
