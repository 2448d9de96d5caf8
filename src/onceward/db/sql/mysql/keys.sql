-- name: table
onceward_records FORCE INDEX (PRIMARY);

-- name: within_scope
-- Given "=", MariaDB reads from the start of the scope for every slice.
scope >= :scope AND scope <= :scope;

-- name: within_operation
operation >= :operation AND operation <= :operation;

-- name: after_scope
-- Written out, because a comparison of rows would not use the index.
(scope > :last_scope OR (scope = :last_scope AND operation > :last_operation)
    OR (scope = :last_scope AND operation = :last_operation AND idempotency_key > :last_key));

-- name: after_operation
(operation > :last_operation OR (operation = :last_operation AND idempotency_key > :last_key));
