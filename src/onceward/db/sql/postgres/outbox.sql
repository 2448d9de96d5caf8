-- name: among
= ANY (CAST(:seqs AS bigint[]));

-- name: insert_arrays
INSERT INTO onceward_outbox (event_id, destination, stream, event_type, body, created_at_ms, due_at_ms)
SELECT event_id, destination, stream, event_type, body, {now_ms}, {now_ms}
FROM unnest(
    CAST(:event_id AS text[]), CAST(:destination AS text[]), CAST(:stream AS text[]),
    CAST(:event_type AS text[]), CAST(:body AS bytea[])
) WITH ORDINALITY AS new (event_id, destination, stream, event_type, body, place)
ORDER BY place;

-- name: plan
-- A queue's size changes faster than its statistics, and a plan made while it was empty would scan it.
-- Not `jit` itself: asyncpg, looking up a type, would copy that setting to the session.
SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
    set_config('enable_sort', 'off', true), set_config('jit_above_cost', '-1', true);
