"""A worker that takes one key in each way that it could be caught, and never finishes."""

import asyncio
import contextlib
import sys

from onceward import AsyncOnceward


async def idle(conn):
    await conn.execute("SELECT 'ready'")


async def in_a_statement(conn):
    await conn.execute("SELECT 'ready', pg_sleep(600)")


async def in_a_statement_that_ends_late(conn):
    await conn.execute("SELECT 'ready', pg_sleep(18)")


async def in_a_savepoint(conn):
    async with conn.transaction():
        await in_a_statement(conn)


async def between_two_messages(conn):
    await conn.prepare("SELECT 'ready'")  # asyncpg sends no Sync, so the server starts no idle timer


WAYS = [idle, in_a_statement, in_a_statement_that_ends_late, in_a_savepoint, between_two_messages]


async def hold(once, key, way):
    async def work(conn):
        await conn.execute("INSERT INTO effects VALUES ($1)", f"{key} by the vanished")
        await way(conn)
        await asyncio.sleep(600)

    with contextlib.suppress(Exception):
        await once.run(work, scope="alice", operation="pay", key=key)


async def main(url, prefix):
    async with AsyncOnceward(url) as once, AsyncOnceward(url, claim_timeout=600) as patient:
        holds = [hold(once, f"{prefix}-{way.__name__}", way) for way in WAYS]
        await asyncio.gather(hold(patient, f"{prefix}-patient", in_a_statement), *holds)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
