CREATE TABLE ledger_tenants (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE
);

CREATE TABLE ledger_api_keys (
    digest TEXT PRIMARY KEY,
    tenant_id INTEGER NOT NULL REFERENCES ledger_tenants,
    expires_at_ms INTEGER
) WITHOUT ROWID;

-- A deleted account keeps its row, so its version goes on rising if its id is used again.
CREATE TABLE ledger_accounts (
    tenant_id INTEGER NOT NULL,
    id TEXT NOT NULL,
    name TEXT,
    currency TEXT,
    balance INTEGER NOT NULL CHECK (balance >= 0),
    version INTEGER NOT NULL,
    deleted INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (tenant_id, id)
) WITHOUT ROWID;

CREATE INDEX ledger_accounts_open ON ledger_accounts (tenant_id, id) WHERE NOT deleted;

CREATE TABLE ledger_transfers (
    tenant_id INTEGER NOT NULL,
    id TEXT NOT NULL,
    from_id TEXT NOT NULL,
    to_id TEXT NOT NULL,
    amount INTEGER NOT NULL CHECK (amount > 0),
    currency TEXT,
    reference TEXT,
    created_at_ms INTEGER NOT NULL,
    PRIMARY KEY (tenant_id, id)
) WITHOUT ROWID;

CREATE TABLE ledger_references (
    tenant_id INTEGER NOT NULL,
    reference TEXT NOT NULL,
    transfer_id TEXT NOT NULL,
    PRIMARY KEY (tenant_id, reference)
) WITHOUT ROWID;

-- A debit is negative. The account '' is the tenant's equity. A posting is a transfer or an opening balance.
CREATE TABLE ledger_entries (
    tenant_id INTEGER NOT NULL,
    account_id TEXT NOT NULL,
    posting_id TEXT NOT NULL,
    amount INTEGER NOT NULL,
    PRIMARY KEY (tenant_id, account_id, posting_id)
) WITHOUT ROWID;
