CREATE TABLE onceward_outbox (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    event_id TEXT NOT NULL UNIQUE,
    destination TEXT NOT NULL,
    stream TEXT,
    event_type TEXT NOT NULL,
    body BLOB NOT NULL,
    -- pending, held (behind an earlier event of its stream), parked, sent or discarded.
    state TEXT NOT NULL DEFAULT 'pending',
    -- The relay that is sending it.
    holder TEXT,
    attempts INTEGER NOT NULL DEFAULT 0,
    last_error TEXT,
    created_at_ms INTEGER NOT NULL,
    -- When the holder's lease ends or, without a holder, when a relay may try. NULL unless pending.
    due_at_ms INTEGER,
    -- The first attempt since the event was emitted or resent.
    trying_since_ms INTEGER,
    -- Until when the receiver surely knows the id, if any attempt reached it.
    safe_until_ms INTEGER,
    -- NULL unless sent or discarded, so that nothing else can be purged.
    expires_at_ms INTEGER
);

CREATE INDEX onceward_outbox_due ON onceward_outbox (destination, due_at_ms, seq) WHERE due_at_ms IS NOT NULL;

CREATE INDEX onceward_outbox_stream ON onceward_outbox (destination, stream, seq)
WHERE stream IS NOT NULL AND expires_at_ms IS NULL;

CREATE INDEX onceward_outbox_unsent ON onceward_outbox (state, created_at_ms) WHERE expires_at_ms IS NULL;

CREATE INDEX onceward_outbox_expiry ON onceward_outbox (expires_at_ms) WHERE expires_at_ms IS NOT NULL;
