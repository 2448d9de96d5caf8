"""The tests that `--sample` keeps: those that a change in a library's internals or ordering would break.

The whole suite runs on the newest libraries. This part of it also runs on the oldest.
"""

import re

EVERY = ""


def on(*names: str) -> str:
    """A pattern for the tests on these drivers or pairs, but not on their variants, such as `asyncpg-url`."""
    return rf"\[({'|'.join(names)})\b(?!-(index|url|async))"


# A file or folder under tests/, and a pattern that the name of a test there must contain.
SAMPLE = {
    "library/test_run.py": on("aiosqlite", "asyncpg", "psycopg", "psycopg-async", r"sqlalchemy-\w+"),
    # The oldest SQLAlchemy leaves a connection to the garbage collector if it is cancelled while connecting.
    "library/test_faults.py": on("aiosqlite", "asyncpg", "psycopg") + "|^(?!test_cancelled).*-asyncpg",
    "library/test_batches.py": on("asyncpg", "psycopg"),
    "library/test_asyncpg_handlers.py": EVERY,
    "library/test_signals.py": on("asyncpg"),
    "cluster/test_pgbouncer.py": on("asyncpg", "psycopg", "sqlalchemy-asyncpg"),
    "sqlalchemy": EVERY,
    "sqlalchemy/test_random_sequences.py": "always_agree" + on("pysqlite", "asyncpg"),
    "http": EVERY,
    "http/test_conformance.py": on(
        "fastapi-sync-postgres",
        "fastapi-async-sqlite",
        "flask-postgres",
        "django-async-postgres",
        "django-drf-atomic-postgres",
    ),
    "django/test_project.py": on("postgres", "sqlite"),
    "django/test_pooler.py": EVERY,
    "testing": EVERY,
    "client": EVERY,
    "check/test_service.py": EVERY,
    "overload/test_connections.py": EVERY,
    "ledger/test_transfers.py": on("sqlite"),
    "ledger/test_contract.py": on("postgres"),
    "queues/test_rabbitmq.py": "duplicates|outage|could_lose|only_when",
}


def pattern_for(file: str) -> str | None:
    """The pattern of a file's own entry, or else of its folder's. None if it has neither."""
    return SAMPLE.get(file, SAMPLE.get(file.partition("/")[0]))


def is_sampled(file: str, test: str) -> bool:
    pattern = pattern_for(file)
    return pattern is not None and re.search(pattern, test) is not None
