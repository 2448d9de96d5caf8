-- name: exists
SELECT count(*) FROM sqlite_master WHERE name = 'onceward_migrations';
