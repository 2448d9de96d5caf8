-- name: plan
-- A scope that is larger than the statistics say would otherwise be read whole, and sorted, for every slice.
-- Not every engine has these settings.
SELECT set_config(name, 'off', true) FROM pg_catalog.pg_settings
WHERE name IN ('enable_sort', 'enable_bitmapscan', 'enable_seqscan', 'jit');
