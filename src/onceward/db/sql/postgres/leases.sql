-- name: prefer_index
-- The table is empty whenever nothing is running, and a plan cached then would scan it all through a burst.
SET LOCAL enable_seqscan = off;
