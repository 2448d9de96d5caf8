from onceward import Item

UNFINISHED = "result = NULL, completed_at_ms = NULL, expires_at_ms = NULL"
_STATES = {
    "expired": "expires_at_ms = 1",
    "in-flight": f"state = 'pending', {UNFINISHED}",
    "parked": f"state = 'parked', {UNFINISHED}",
}


def complete(once, identities, value="answer"):
    items = [Item(scope=scope, operation=operation, key=key) for scope, operation, key in identities]
    once.run_batch(lambda connection, due: [value] * len(due), items)


def put_in_state(engine, key, state):
    engine.query(f"UPDATE onceward_records SET {_STATES[state]} WHERE idempotency_key = '{key}'")


def stop_purging(once):
    once._store.purge_due = lambda recorded: False
