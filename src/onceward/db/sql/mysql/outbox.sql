-- name: among
-- The drivers write a tuple out as a list.
IN :seqs;

-- name: delete
DELETE e FROM onceward_outbox e FORCE INDEX (PRIMARY) WHERE e.seq @seqs;
