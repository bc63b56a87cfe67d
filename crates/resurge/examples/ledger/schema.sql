CREATE TABLE accounts (
    id text PRIMARY KEY,
    cents bigint NOT NULL CHECK (cents >= 0)
);

-- A row for each record whose effect has been applied. Delete rows once the source can no longer replay their records.
CREATE TABLE applied (
    idempotency_key text PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now()
);
