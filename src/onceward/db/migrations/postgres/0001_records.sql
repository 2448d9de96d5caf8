CREATE TABLE onceward_records (
    scope text COLLATE "C" NOT NULL,
    operation text COLLATE "C" NOT NULL,
    idempotency_key text COLLATE "C" NOT NULL,
    -- pending, parked, completed or erased. Only the last two have the times below, and so expire.
    state text NOT NULL,
    fingerprint bytea NOT NULL,
    result bytea,
    completed_at_ms bigint,
    expires_at_ms bigint,
    PRIMARY KEY (scope, operation, idempotency_key)
);

CREATE INDEX onceward_records_expiry ON onceward_records (expires_at_ms);

CREATE TABLE onceward_secrets (
    secret text PRIMARY KEY,
    signs_from_ms bigint NOT NULL,
    expires_at_ms bigint
);

INSERT INTO onceward_secrets VALUES (gen_random_uuid()::text || gen_random_uuid()::text || gen_random_uuid()::text, 0, NULL);

-- Setting it is a write that takes no lock and leaves no row, and so a way to wait for the standby.
CREATE SEQUENCE onceward_standby_barrier;

-- Always empty. Above READ COMMITTED, a transaction that keeps conflicting locks it in order to run alone.
CREATE TABLE onceward_turnstile ();

-- Whether this platform can notice a worker that dies in mid-statement. The answer holds for as long as any plan.
CREATE FUNCTION onceward_checks_clients_v1() RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT current_setting('server_version_num') >= '15' AND current_setting('dynamic_shared_memory_type') <> 'windows'
$$;

-- Takes the locks that a transaction needs only with an unusual timeout or isolation level.
CREATE FUNCTION onceward_announce_v1(claim_timeout_ms bigint) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF claim_timeout_ms <> 20000 THEN  -- other sessions can see a lock, but not a setting
        PERFORM pg_advisory_xact_lock_shared('onceward_records'::regclass::oid::integer, claim_timeout_ms::integer);
    END IF;
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        LOCK TABLE onceward_turnstile IN ROW SHARE MODE;
    END IF;
    RETURN '';
END $$;

-- Readies a transaction for claims. Every setting ends with the transaction, as a pooler requires.
-- It is one expression, so that the server can inline it.
CREATE FUNCTION onceward_begin_v1(claim_timeout_ms bigint, lock_timeout_ms bigint) RETURNS text LANGUAGE sql AS $$
    SELECT concat(
        CASE WHEN claim_timeout_ms IS NOT NULL THEN concat(
            set_config('idle_in_transaction_session_timeout', claim_timeout_ms::text, true),
            set_config('lock_timeout', lock_timeout_ms::text, true),
            CASE WHEN onceward_checks_clients_v1() THEN set_config('client_connection_check_interval', '1000', true) END
        ) END,
        CASE WHEN claim_timeout_ms <> 20000 OR current_setting('transaction_isolation') <> 'read committed'
            THEN onceward_announce_v1(claim_timeout_ms) END,
        -- This also proves later that the transaction is still the same one.
        set_config('onceward.claim', 'begun', true))
$$;

-- The advisory lock that holds a scope, operation and key.
CREATE FUNCTION onceward_lock_id_v1(text, text, text) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT hashtextextended($1 || E'\n' || $2 || E'\n' || $3, 'onceward_records'::regclass::oid::bigint)
$$;

-- Tries for the lock of a scope, operation and key. Gives 'free' or 'recorded' if it is now held, and
-- otherwise 'busy'. Given the two timeouts, it readies the transaction first.
CREATE FUNCTION onceward_hold_v1(text, text, text, bigint, bigint) RETURNS text LANGUAGE plpgsql
-- A plan cached while the table was empty must not outlive that.
SET enable_seqscan = off AS $$
DECLARE
    ignored text := CASE WHEN $4 IS NOT NULL THEN onceward_begin_v1($4, $5) END;
BEGIN
    IF NOT pg_try_advisory_xact_lock(onceward_lock_id_v1($1, $2, $3)) THEN
        RETURN 'busy';
    END IF;
    -- A later statement than the lock, so that its snapshot shows what the last holder committed.
    PERFORM FROM onceward_records WHERE scope = $1 AND operation = $2 AND idempotency_key = $3;
    RETURN CASE WHEN FOUND THEN 'recorded' ELSE 'free' END;
END $$;

-- Ends the session that holds a key, if it has sent nothing for its own claim_timeout. The idle timer misses
-- a worker that froze in mid-statement or in mid-message, and its kernel goes on answering keepalives.
CREATE FUNCTION onceward_evict_v1(text, text, text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    records oid := 'onceward_records'::regclass;
    lock_id bigint := onceward_lock_id_v1($1, $2, $3);
    ended bigint;
BEGIN
    -- A commit that waits for the standby is not the worker's silence.
    WITH held AS MATERIALIZED (SELECT * FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND granted)
    SELECT count(pg_terminate_backend(a.pid)) INTO ended FROM pg_stat_get_activity(NULL) a
    WHERE a.xact_start IS NOT NULL AND a.query_start < statement_timestamp() - interval '1 s'
        AND a.datid = (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database())
        AND a.wait_event IS DISTINCT FROM 'SyncRep'
        AND statement_timestamp() - a.query_start > (
            SELECT interval '1 ms'
                * coalesce(max(objid::bigint) FILTER (WHERE objsubid = 2 AND classid = records), 20000)
            FROM held WHERE pid = a.pid
            HAVING bool_or(objsubid = 1 AND (classid::bigint << 32 | objid::bigint) = lock_id));
EXCEPTION WHEN insufficient_privilege THEN  -- another role's session
END $$;

-- Holds each free key, and returns a row for each of the others.
CREATE FUNCTION onceward_claim_v1(
    scopes text[], operations text[], keys text[], claim_timeout_ms bigint, lock_timeout_ms bigint
) RETURNS TABLE (
    item integer, state text, fingerprint bytea, result bytea,
    completed_at_ms bigint, expires_at_ms bigint, unconfirmed boolean
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    ignored text := onceward_begin_v1(claim_timeout_ms, lock_timeout_ms);
    now_ms bigint := date_part('epoch', statement_timestamp()) * 1000;
    asked boolean := false;
    held boolean[];
    i integer;
BEGIN
    held := ARRAY(
        SELECT pg_try_advisory_xact_lock(onceward_lock_id_v1(w.scope, w.operation, w.key))
        FROM (SELECT unnest(scopes), unnest(operations), unnest(keys)) w (scope, operation, key));
    -- A later statement than the locks, so that its snapshot shows what the last holders committed.
    FOR i, state, fingerprint, result, completed_at_ms, expires_at_ms IN
        SELECT w.n, r.*
        FROM (SELECT unnest(scopes), unnest(operations), unnest(keys), generate_subscripts(keys, 1))
            w (scope, operation, key, n)
        LEFT JOIN LATERAL (
            SELECT r.state, r.fingerprint, r.result, r.completed_at_ms, r.expires_at_ms FROM onceward_records r
            WHERE r.scope = w.scope AND r.operation = w.operation AND r.idempotency_key = w.key LIMIT 1) r ON true
        WHERE r.state IS NOT NULL OR NOT held[w.n]
    LOOP
        IF expires_at_ms <= now_ms THEN
            IF held[i] THEN
                -- The addition keeps the planner from the expiry index, where it would read every expired row.
                DELETE FROM onceward_records r
                WHERE r.scope = scopes[i] AND r.operation = operations[i]
                    AND r.idempotency_key = keys[i] AND r.expires_at_ms + 0 <= now_ms;
                CONTINUE;
            END IF;
            state := NULL;
        END IF;
        IF state IS NULL AND NOT asked THEN
            asked := true;  -- once for a batch, since it reads every lock
            PERFORM onceward_evict_v1(scopes[i], operations[i], keys[i]);
        END IF;
        item := i - 1;
        unconfirmed := state IS NOT NULL
            AND (current_setting('synchronous_standby_names') <> '' OR pg_is_in_recovery());
        RETURN NEXT;
    END LOOP;
END $$;

-- A record must not commit once the transaction that held its effect has ended.
CREATE FUNCTION onceward_require_claim_v1() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('onceward.claim', true) <> '' THEN
        RETURN true;
    END IF;
    RAISE no_active_sql_transaction USING MESSAGE = 'The transaction that claimed this key has ended.';
END $$;
