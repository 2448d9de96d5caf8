-- name: lock
SELECT pg_advisory_xact_lock(8029464471996363364) IS NULL;

-- name: exists
-- Not to_regclass(), whose cache may predate the wait for the lock.
SELECT count(*) FROM pg_catalog.pg_tables
WHERE tablename = 'onceward_migrations' AND schemaname = ANY (current_schemas(false));
