-- name: describe
SELECT version(),
    EXISTS (SELECT 1 FROM pg_catalog.pg_extension WHERE extname = 'citus'),
    EXISTS (SELECT 1 FROM pg_catalog.pg_tables
        WHERE tablename = 'onceward_records' AND schemaname = ANY (current_schemas(false))),
    EXISTS (SELECT 1 FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
        WHERE left(p.proname, 14) = 'onceward_claim' AND n.nspname = ANY (current_schemas(false)));
