import asyncio

import pytest

from onceward import PreconditionFailed, SetupError
from tests.library.drivers import done

TRANSFER = {"scope": "alice", "purpose": "transfer"}


async def test_of_many_requests_with_one_token_one_commits(once, database):
    token = (await once.preconditions()).token({1: 0, 2: 0}, **TRANSFER)
    other = await database.process()  # reads the stored secret inside its first transaction

    async def write(sql):
        rows = await sql(
            "SELECT id, amount FROM counters ORDER BY id" + " FOR UPDATE" * (not database.sqlite)
        )
        (await done(other.once.preconditions())).check_token(token, dict(rows), **TRANSFER)
        await sql("UPDATE counters SET amount = amount + 1")

    results = await asyncio.gather(*(other.run(write, key=n) for n in range(12)), return_exceptions=True)
    assert sum(isinstance(result, PreconditionFailed) for result in results) == 11
    assert await once.sql("SELECT amount FROM counters") == [(1,), (1,)]
    (winner,) = await once.records()
    assert (await other.run(write, key=winner)).replayed


async def test_rotation_keeps_tokens_in_use_until_the_grace_ends(once, database):
    async def after(seconds):
        await once.sql(
            f"UPDATE onceward_secrets SET signs_from_ms = signs_from_ms - {seconds * 1000}, "
            f"expires_at_ms = expires_at_ms - {seconds * 1000}"
        )
        return await (await database.process(pool_size=1)).preconditions()

    old = (await once.preconditions()).token({"a": 1}, **TRANSFER)
    await once.rotate_secret(grace=3600)
    early = await after(0)
    assert early.token({"a": 1}, **TRANSFER) == old  # other processes may not know the new secret yet
    new = (later := await after(100)).token({"a": 1}, **TRANSFER)
    assert new != old
    early.check_token(new, {"a": 1}, **TRANSFER)
    later.check_token(old, {"a": 1}, **TRANSFER)
    with pytest.raises(PreconditionFailed):
        (await after(3600)).check_token(old, {"a": 1}, **TRANSFER)


async def test_given_secrets_need_no_database(empty_database):
    old, both = [await empty_database.process(secret=secret) for secret in ("old", ["new", b"old"])]
    token = (await old.preconditions()).token({"a": 1}, **TRANSFER)
    (await both.preconditions()).check_token(token, {"a": 1}, **TRANSFER)
    assert (await both.preconditions()).token({"a": 1}, **TRANSFER) != token
    with pytest.raises(SetupError, match="secret="):
        await both.rotate_secret()
