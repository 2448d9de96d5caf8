-- Only MySQL reads /*! ... */. Without those hints it may scan, and then waits for rows that it passes.
-- @seqs stands for a test against a list of numbers: the dialect's `among`, or else a plain IN.

-- name: insert
INSERT INTO onceward_outbox (event_id, destination, stream, event_type, body, created_at_ms, due_at_ms) VALUES;

-- name: insert_row
(:event_id, :destination, :stream, :event_type, :body, {now_ms}, {now_ms});

-- name: due
-- There is no cursor to fall behind: a row that commits late is due like any other.
SELECT seq, event_id, stream, event_type, CASE WHEN length(body) <= :small_bytes THEN body END, length(body),
    attempts, created_at_ms, {now_ms} - trying_since_ms, safe_until_ms - {now_ms}
FROM onceward_outbox /*! FORCE INDEX (onceward_outbox_due) */
WHERE destination = :destination AND due_at_ms <= {now_ms}
ORDER BY due_at_ms, seq LIMIT :most {skip_locked};

-- name: bodies
SELECT seq, body FROM onceward_outbox /*! FORCE INDEX (PRIMARY) */ WHERE seq @seqs;

-- name: heads
SELECT e.seq, (
    SELECT head.seq FROM onceward_outbox head /*! FORCE INDEX (onceward_outbox_stream) */
    WHERE head.destination = e.destination AND head.stream = e.stream AND head.expires_at_ms IS NULL
    ORDER BY head.seq LIMIT 1
) FROM onceward_outbox e /*! FORCE INDEX (PRIMARY) */ WHERE e.seq @seqs;

-- name: lock_unsent
SELECT seq, expires_at_ms FROM onceward_outbox /*! FORCE INDEX (PRIMARY) */ WHERE seq @seqs {skip_locked};

-- name: hold
UPDATE onceward_outbox /*! FORCE INDEX (PRIMARY) */ SET state = 'held', holder = NULL, due_at_ms = NULL
WHERE seq @seqs;

-- name: first_held
SELECT (
    SELECT held.seq FROM onceward_outbox held /*! FORCE INDEX (onceward_outbox_stream) */
    WHERE held.destination = e.destination AND held.stream = e.stream AND held.expires_at_ms IS NULL
        AND held.state = 'held'
    ORDER BY held.seq LIMIT 1
) FROM onceward_outbox e /*! FORCE INDEX (PRIMARY) */ WHERE e.seq @seqs;

-- name: unhold
UPDATE onceward_outbox /*! FORCE INDEX (PRIMARY) */ SET state = 'pending', due_at_ms = created_at_ms
WHERE seq @seqs AND state = 'held';

-- name: lease
UPDATE onceward_outbox /*! FORCE INDEX (PRIMARY) */
SET holder = :holder, attempts = attempts + 1, due_at_ms = {now_ms} + :lease_ms,
    trying_since_ms = COALESCE(trying_since_ms, {now_ms}),
    safe_until_ms = COALESCE(safe_until_ms, {now_ms} + :remembered_ms)
WHERE seq @seqs;

-- name: renew
UPDATE onceward_outbox /*! FORCE INDEX (PRIMARY) */ SET due_at_ms = {now_ms} + :lease_ms
WHERE seq @seqs AND holder = :holder;

-- name: give_back
-- Each assignment reads only columns that come after it, because MySQL would show it the new values.
UPDATE onceward_outbox /*! FORCE INDEX (PRIMARY) */
SET trying_since_ms = CASE WHEN attempts > 1 THEN trying_since_ms END,
    safe_until_ms = CASE WHEN attempts > 1 THEN safe_until_ms END,
    attempts = attempts - 1, holder = NULL, due_at_ms = created_at_ms
WHERE seq @seqs AND holder = :holder;

-- name: sent
UPDATE onceward_outbox /*! FORCE INDEX (PRIMARY) */
SET state = 'sent', holder = NULL, due_at_ms = NULL, expires_at_ms = {now_ms} + :retention_ms
WHERE seq @seqs AND holder = :holder;

-- name: retry
UPDATE onceward_outbox /*! FORCE INDEX (PRIMARY) */
SET holder = NULL, due_at_ms = {now_ms} + :delay_ms, last_error = :error
WHERE seq @seqs AND holder = :holder;

-- name: park
UPDATE onceward_outbox /*! FORCE INDEX (PRIMARY) */
SET state = 'parked', holder = NULL, due_at_ms = NULL, last_error = :error
WHERE seq @seqs AND holder = :holder;

-- name: expired
SELECT seq FROM onceward_outbox /*! FORCE INDEX (onceward_outbox_expiry) */
WHERE expires_at_ms <= {now_ms} ORDER BY expires_at_ms LIMIT :most {skip_locked};

-- name: delete
DELETE FROM onceward_outbox WHERE seq @seqs;

-- name: describe
SELECT seq, event_id, event_type, destination, stream, state, attempts, last_error, created_at_ms, due_at_ms,
    safe_until_ms, CASE WHEN :with_body = 1 THEN body END
FROM onceward_outbox;

-- name: find
SELECT seq FROM onceward_outbox WHERE event_id = :event_id;

-- name: lock
SELECT state, holder IS NOT NULL AND due_at_ms > {now_ms}, safe_until_ms <= {now_ms}
FROM onceward_outbox WHERE seq = :seq {for_update};

-- name: resend
UPDATE onceward_outbox
SET state = 'pending', holder = NULL, due_at_ms = {now_ms}, trying_since_ms = NULL, expires_at_ms = NULL,
    safe_until_ms = CASE WHEN :force = 0 THEN safe_until_ms END
WHERE seq = :seq;

-- name: discard
UPDATE onceward_outbox
SET state = 'discarded', holder = NULL, due_at_ms = NULL, expires_at_ms = {now_ms} + :retention_ms
WHERE seq = :seq;

-- name: stats
SELECT state, COUNT(*), {now_ms} - MIN(created_at_ms) FROM onceward_outbox
WHERE expires_at_ms IS NULL GROUP BY state;
