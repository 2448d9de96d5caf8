-- DDL commits at once here, so each statement may be repeated after a crash.
-- Each server reads only its own collation. Both compare bytes, trailing spaces included.
CREATE TABLE IF NOT EXISTS onceward_records (
    scope varchar(255) NOT NULL,
    operation varchar(128) NOT NULL,
    idempotency_key varchar(255) NOT NULL,
    -- pending, parked, completed or erased. Only the last two have the times below, and so expire.
    state varchar(16) NOT NULL,
    fingerprint varbinary(255) NOT NULL,
    result longblob,
    completed_at_ms bigint,
    expires_at_ms bigint,
    PRIMARY KEY (scope, operation, idempotency_key),
    INDEX onceward_records_expiry (expires_at_ms)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARSET=utf8mb4 /*!80017 COLLATE=utf8mb4_0900_bin */ /*M! COLLATE=utf8mb4_nopad_bin */;

CREATE TABLE IF NOT EXISTS onceward_secrets (
    secret varchar(128) NOT NULL PRIMARY KEY,
    signs_from_ms bigint NOT NULL,
    expires_at_ms bigint
) ENGINE=InnoDB CHARSET=ascii COLLATE=ascii_bin;

-- MariaDB has no strong random source before 10.10. There, migrate() adds the secret.
INSERT INTO onceward_secrets (secret, signs_from_ms)
SELECT secret, 0 FROM (
    SELECT COALESCE(/*!80017 HEX(RANDOM_BYTES(32)), */ /*M!101000 HEX(RANDOM_BYTES(32)), */ '') AS secret LIMIT 1
) AS made
WHERE secret <> '' AND NOT EXISTS (SELECT 1 FROM onceward_secrets);
