"""The file that a SQLite URL names. After a clean stop, it can be copied or moved by itself."""

import contextlib
import shutil
import sqlite3

import pytest

from onceward import AsyncOnceward, Onceward, SetupError

KEY = {"scope": "alice", "operation": "pay", "key": "k"}


def keys_in_a_copy(url):
    path = url.removeprefix("sqlite:///")
    with contextlib.closing(sqlite3.connect(shutil.copy(path, f"{path}.copy"))) as copy:
        return copy.execute("SELECT idempotency_key FROM onceward_records").fetchall()


def test_closing_leaves_everything_in_the_main_file(sqlite_url):
    with Onceward(sqlite_url) as once:
        once.migrate()
        once.run(lambda conn: None, **KEY)
        assert once.look_up(**KEY)
    assert keys_in_a_copy(sqlite_url) == [("k",)]


async def test_so_does_closing_an_async_one(sqlite_url):
    async with AsyncOnceward(sqlite_url) as once:
        await once.migrate()
        await once.run(lambda conn: None, **KEY)
        assert await once.look_up(**KEY)
    assert keys_in_a_copy(sqlite_url) == [("k",)]


def test_options_do_not_become_part_of_its_name(sqlite_url):
    with pytest.raises(SetupError, match="no options"):
        Onceward(f"{sqlite_url}?timeout=5")


def test_a_purge_that_meets_another_writer_gives_way_in_silence(sqlite_url, monkeypatch, caplog):
    with (
        Onceward(sqlite_url) as once,
        contextlib.closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as other,
    ):
        once.migrate()
        monkeypatch.setattr(once._store, "purge_due", lambda recorded: other.execute("BEGIN IMMEDIATE"))
        assert once.run(lambda conn: 1, **KEY).value == 1
        assert other.in_transaction
    assert caplog.messages == []
