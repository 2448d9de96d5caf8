import sqlite3
from contextlib import closing


def slow_down(file, table):
    """Each insert takes tens of milliseconds. Otherwise a busy machine can make each of a few kills late."""
    with closing(sqlite3.connect(file, timeout=30)) as connection:
        connection.execute(
            f"CREATE TRIGGER dawdle AFTER INSERT ON {table} BEGIN SELECT length(randomblob(10000000)); END"
        )
