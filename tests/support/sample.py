"""The tests that `--sample` keeps: those that a change in a library's internals or ordering would break.

The whole suite runs on the pinned libraries. This part of it also runs on the oldest and the newest.
"""

import re

EVERY = ""

# A file or folder under tests/, and a pattern that the name of a test there must contain.
SAMPLE = {
    "library/test_run.py": r"\[(aiosqlite|asyncpg|psycopg|psycopg-async|sqlalchemy-\w+)(?!-index|-url)\b",
    "library/test_faults.py": r"\[(aiosqlite|asyncpg|psycopg|sqlalchemy-asyncpg|sqlalchemy-pymysql)(?!-index|-url)\b",
    "library/test_batches.py": r"\[(asyncpg|psycopg)\]",
    "library/test_asyncpg_handlers.py": EVERY,
    "library/test_signals.py": r"\[asyncpg\]|telemetry",
    "cluster/test_pgbouncer.py": EVERY,
    "sqlalchemy": EVERY,
    "http/test_conformance.py": (
        r"\[(fastapi-sync-postgres|fastapi-async-sqlite|flask-postgres"
        r"|django-async-postgres|django-drf-atomic-postgres)\b"
    ),
    "http": EVERY,
    "django": EVERY,
    "testing": EVERY,
    "client": EVERY,
    "ledger/test_transfers.py": EVERY,
    "ledger/test_contract.py": EVERY,
    "queues/test_rabbitmq.py": EVERY,
    "queues/test_frameworks.py": EVERY,
    "check/test_service.py": EVERY,
}


def pattern_for(file: str) -> str | None:
    """The pattern of a file's own entry, or else of its folder's. None if it has neither."""
    return SAMPLE.get(file, SAMPLE.get(file.partition("/")[0]))


def is_sampled(file: str, test: str) -> bool:
    pattern = pattern_for(file)
    return pattern is not None and re.search(pattern, test) is not None
