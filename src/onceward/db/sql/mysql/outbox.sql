-- name: delete
DELETE e FROM onceward_outbox e FORCE INDEX (PRIMARY) WHERE e.seq @seqs;
