"""Consumers that write one bill for each message: `python -m bench.apps.consumers NAME PORT POSTGRES_URL`.

There is no broker, which would cost every contestant the same. `POST /run` feeds messages from memory.
"""

import asyncio
import itertools
import sys
import time
from datetime import timedelta
from functools import partial

import asyncpg
import uvicorn
import uvloop
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from bench.apps.asgi import POOL_SIZE, pool_options
from onceward import AsyncOnceward, Message, Outcome

PREFETCH = 256
RETENTION = timedelta(days=7)
BILL = "INSERT INTO bills VALUES ($1, $2)"
BILLS = "INSERT INTO bills SELECT * FROM unnest($1::bigint[], $2::text[])"


def message_for(serial):
    return Message(
        f"00000000-0000-4000-8000-{serial:012d}", {"serial": serial, "customer": f"c{serial % 97}"}
    )


def one_by_one(handle, in_flight=PREFETCH):
    """As a broker that pushes: each message is a task, and `in_flight` are unacknowledged at a time."""

    async def consume(serials):
        async def worker():
            for serial in serials:
                await handle(message_for(serial))

        await asyncio.gather(*(worker() for _ in range(in_flight)))

    return consume


def write_bill(connection, message):
    return connection.execute(BILL, message.payload["serial"], message.payload["customer"])


async def write_bills(connection, messages):
    columns = ([message.payload[name] for message in messages] for name in ("serial", "customer"))
    await connection.execute(BILLS, *columns)


async def unprotected(url):
    return one_by_one(partial(write_bill, await asyncpg.create_pool(url, **pool_options())))


async def consumer(url, *, batch):
    once = AsyncOnceward(await asyncpg.create_pool(url, **pool_options()))
    await once.migrate()
    return once.consumer("billing", retention=RETENTION, batch=batch)(write_bills if batch else write_bill)


async def onceward(url, *, batch):
    return one_by_one((await consumer(url, batch=batch)).handle)


async def onceward_polled(url):
    """As a broker that is polled, by two loops."""
    billing = await consumer(url, batch=True)

    async def poll(serials):
        while messages := [message_for(serial) for serial in itertools.islice(serials, PREFETCH // 2)]:
            for result in await billing.handle_batch(messages):
                if not isinstance(result, Outcome):
                    raise result

    return lambda serials: asyncio.gather(poll(serials), poll(serials))


async def idemkit(url, in_flight):
    from idemkit import ConsumerAction, IdempotentConsumer, QueueConfig
    from idemkit.backends.postgres import PostgresBackend, init_pg

    await init_pg(url)
    pool = await asyncpg.create_pool(url, **pool_options())

    async def handler(message):
        await write_bill(pool, message)

    dispatch = IdempotentConsumer(
        backend=PostgresBackend.from_url(url, **pool_options(POOL_SIZE + 1)),
        config=QueueConfig(
            dedup_id=lambda message: message.id,
            receive_count=lambda message: 1,
            visibility_timeout_seconds=60,
            expires_after_seconds=RETENTION.total_seconds(),
        ),
        handler=handler,
    ).dispatch

    async def handle(message):
        if (result := await dispatch(message)).action is not ConsumerAction.ACK:
            raise RuntimeError(result)

    return one_by_one(handle, in_flight)


BUILDERS = {
    "onceward-batched": partial(onceward, batch=True),
    "onceward-polled": onceward_polled,
    "onceward-single": partial(onceward, batch=False),
    "idemkit-postgres": partial(idemkit, in_flight=PREFETCH),
    # With no queue for its pool, in case that suits it better.
    "idemkit-postgres-16": partial(idemkit, in_flight=POOL_SIZE),
    "unprotected": unprotected,
}


async def serve(name, port, url):
    consume = await BUILDERS[name](url)

    async def run(request):
        """Serials count up from `first`, or with `cycle` go round that many. Every one given is handled."""
        plan, given, started = await request.json(), 0, time.monotonic()

        def serials():
            nonlocal given
            while time.monotonic() < started + plan["seconds"]:
                given += 1
                yield plan["first"] + ((given - 1) % plan["cycle"] if plan["cycle"] else given - 1)

        await consume(serials())
        return JSONResponse({"handled": given, "seconds": time.monotonic() - started})

    app = Starlette(routes=[Route("/run", run, methods=["POST"])])
    await uvicorn.Server(uvicorn.Config(app, port=int(port), log_level="warning")).serve()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
