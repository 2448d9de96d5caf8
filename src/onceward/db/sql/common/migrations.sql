-- name: create
CREATE TABLE IF NOT EXISTS onceward_migrations (
    component varchar(64) NOT NULL,
    version integer NOT NULL,
    PRIMARY KEY (component, version)
);

-- name: applied
SELECT component, version FROM onceward_migrations;
