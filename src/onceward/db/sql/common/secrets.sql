-- name: valid
-- The one that signs comes first.
SELECT secret FROM onceward_secrets
WHERE expires_at_ms IS NULL OR expires_at_ms > {now_ms}
ORDER BY signs_from_ms > {now_ms}, signs_from_ms DESC, secret;

-- name: delete_expired
DELETE FROM onceward_secrets WHERE expires_at_ms <= {now_ms};

-- name: retire
UPDATE onceward_secrets SET expires_at_ms = {now_ms} + :after_ms
WHERE expires_at_ms IS NULL OR expires_at_ms > {now_ms} + :after_ms;

-- name: add
INSERT INTO onceward_secrets (secret, signs_from_ms) VALUES (:secret, {now_ms} + :after_ms);
