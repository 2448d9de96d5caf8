CREATE TABLE IF NOT EXISTS onceward_outbox (
    seq bigint NOT NULL AUTO_INCREMENT PRIMARY KEY,
    event_id varchar(64) NOT NULL,
    destination varchar(128) NOT NULL,
    stream varchar(255),
    event_type varchar(128) NOT NULL,
    body longblob NOT NULL,
    -- pending, held (behind an earlier event of its stream), parked, sent or discarded.
    state varchar(16) NOT NULL DEFAULT 'pending',
    -- The relay that is sending it.
    holder varchar(64),
    attempts bigint NOT NULL DEFAULT 0,
    last_error varchar(255),
    created_at_ms bigint NOT NULL,
    -- When the holder's lease ends or, without a holder, when a relay may try. NULL unless pending.
    due_at_ms bigint,
    -- The first attempt since the event was emitted or resent.
    trying_since_ms bigint,
    -- Until when the receiver surely knows the id, if any attempt reached it.
    safe_until_ms bigint,
    -- NULL unless sent or discarded, so that nothing else can be purged.
    expires_at_ms bigint,
    UNIQUE KEY onceward_outbox_id (event_id),
    KEY onceward_outbox_due (destination, due_at_ms),
    KEY onceward_outbox_stream (destination, stream, expires_at_ms),
    KEY onceward_outbox_expiry (expires_at_ms, state, created_at_ms)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARSET=utf8mb4 /*!80017 COLLATE=utf8mb4_0900_bin */ /*M! COLLATE=utf8mb4_nopad_bin */;
