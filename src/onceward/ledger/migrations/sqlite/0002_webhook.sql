-- At most one row: the secret that was generated because none was given.
CREATE TABLE ledger_webhook_secret (
    id integer PRIMARY KEY CHECK (id = 1),
    secret text NOT NULL
);
