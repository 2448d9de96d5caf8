-- name: among
IN (SELECT value FROM json_each(:seqs));
