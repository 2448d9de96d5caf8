CREATE TABLE ledger_tenants (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text COLLATE "C" NOT NULL UNIQUE
);

CREATE TABLE ledger_api_keys (
    digest text COLLATE "C" PRIMARY KEY,
    tenant_id integer NOT NULL REFERENCES ledger_tenants,
    expires_at_ms bigint
);

-- A deleted account keeps its row, so its version goes on rising if its id is used again.
CREATE TABLE ledger_accounts (
    tenant_id integer NOT NULL,
    id text COLLATE "C" NOT NULL,
    name text,
    currency text,
    balance bigint NOT NULL CHECK (balance >= 0),
    version bigint NOT NULL,
    deleted boolean NOT NULL DEFAULT FALSE,
    PRIMARY KEY (tenant_id, id)
) WITH (fillfactor = 50);

CREATE INDEX ledger_accounts_open ON ledger_accounts (tenant_id, id) WHERE NOT deleted;

-- The next three tables have one index each, so no plan can choose the wrong one.
CREATE TABLE ledger_transfers (
    tenant_id integer NOT NULL,
    id text COLLATE "C" NOT NULL,
    from_id text COLLATE "C" NOT NULL,
    to_id text COLLATE "C" NOT NULL,
    amount bigint NOT NULL CHECK (amount > 0),
    currency text,
    reference text COLLATE "C",
    created_at_ms bigint NOT NULL,
    PRIMARY KEY (tenant_id, id)
);

CREATE TABLE ledger_references (
    tenant_id integer NOT NULL,
    reference text COLLATE "C" NOT NULL,
    transfer_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (tenant_id, reference)
);

-- A debit is negative. The account '' is the tenant's equity. A posting is a transfer or an opening balance.
CREATE TABLE ledger_entries (
    tenant_id integer NOT NULL,
    account_id text COLLATE "C" NOT NULL,
    posting_id text COLLATE "C" NOT NULL,
    amount bigint NOT NULL,
    PRIMARY KEY (tenant_id, account_id, posting_id)
);

-- Locks the accounts in the order given, and reads all that a batch of transfers depends on.
-- The settings and the unflattened subqueries make each an index probe, whatever the tables' sizes.
CREATE FUNCTION ledger_lock_v1(
    account_tenants integer[], account_ids text[], reference_tenants integer[], refs text[], digests text[]
) RETURNS TABLE (kind text, item bigint, label text, number bigint, version bigint) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT 'account', w.n - 1, a.currency, a.balance, a.version
    FROM unnest(account_tenants, account_ids) WITH ORDINALITY w (tenant_id, id, n), LATERAL (
        SELECT a.currency, a.balance, a.version FROM ledger_accounts a
        WHERE a.tenant_id = w.tenant_id AND a.id = w.id AND NOT a.deleted FOR NO KEY UPDATE) a;
    -- A later statement, so that it sees what the locks' last holders committed.
    RETURN QUERY
    SELECT 'reference', w.n - 1, r.transfer_id, NULL::bigint, NULL::bigint
    FROM unnest(reference_tenants, refs) WITH ORDINALITY w (tenant_id, reference, n), LATERAL (
        SELECT r.transfer_id FROM ledger_references r
        WHERE r.tenant_id = w.tenant_id AND r.reference = w.reference LIMIT 1) r
    UNION ALL
    SELECT 'api-key', NULL, k.digest, k.expires_at_ms, NULL
    FROM ledger_api_keys k WHERE k.digest = ANY (digests);
END $$;
