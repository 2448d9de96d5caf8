-- name: create
CREATE TABLE IF NOT EXISTS onceward_migrations (
    component varchar(64) NOT NULL,
    version integer NOT NULL,
    PRIMARY KEY (component, version)
) ENGINE=InnoDB;

-- name: applied
-- The last migrator unlocks just before it commits. A locking read waits for that commit.
SELECT component, version FROM onceward_migrations LOCK IN SHARE MODE;

-- name: lock
SELECT GET_LOCK(SHA2(CONCAT(DATABASE(), ' onceward migrations'), 256), 120), VERSION();

-- name: unlock
DO RELEASE_LOCK(SHA2(CONCAT(DATABASE(), ' onceward migrations'), 256));

-- name: exists
SELECT count(*) FROM information_schema.tables
WHERE table_schema = DATABASE() AND table_name = 'onceward_migrations';

-- name: any_secret
SELECT 1 FROM onceward_secrets LIMIT 1 LOCK IN SHARE MODE;
