CREATE TABLE onceward_records (
    scope TEXT NOT NULL,
    operation TEXT NOT NULL,
    idempotency_key TEXT NOT NULL,
    -- pending, parked, completed or erased. Only the last two have the times below, and so expire.
    state TEXT NOT NULL,
    fingerprint BLOB NOT NULL,
    result BLOB,
    completed_at_ms INTEGER,
    expires_at_ms INTEGER,
    PRIMARY KEY (scope, operation, idempotency_key)
);

CREATE INDEX onceward_records_expiry ON onceward_records (expires_at_ms);

CREATE TABLE onceward_secrets (
    secret TEXT PRIMARY KEY,
    signs_from_ms INTEGER NOT NULL,
    expires_at_ms INTEGER
);

INSERT INTO onceward_secrets VALUES (hex(randomblob(32)), 0, NULL);
