"""One transfer handler on Starlette and asyncpg, under each contestant's protection.

    python -m bench.apps.asgi CONTESTANT PORT POSTGRES_URL [REDIS_URL]

Each contestant imports its library for itself, so that none carries another's memory.
"""

import sys
from functools import partial

import asyncpg
import uvicorn
import uvloop
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

POOL_SIZE = 16
DEBIT = "UPDATE accounts SET balance = balance - $2 WHERE id = $1 AND balance >= $2"
CREDIT = "UPDATE accounts SET balance = balance + $2 WHERE id = $1"
RECORD = "INSERT INTO transfers (source, target, amount) VALUES ($1, $2, $3) RETURNING id"


async def skip_reset(connection):
    """Saves every contestant asyncpg's round trip on release; nothing here leaves session state."""


def pool_options(size=POOL_SIZE):
    return {"min_size": size, "max_size": size, "reset": skip_reset}


async def move_money(pool, order):
    """The new transfer's id, or None when funds are short."""
    async with pool.acquire() as connection, connection.transaction():
        if await connection.execute(DEBIT, order["from"], order["amount"]) == "UPDATE 0":
            return None
        await connection.execute(CREDIT, order["to"], order["amount"])
        return await connection.fetchval(RECORD, order["from"], order["to"], order["amount"])


def application(execute):
    """`execute(request, order)` does what `move_money` does."""

    async def create_transfer(request):
        order = await request.json()
        transfer_id = await execute(request, order)
        if transfer_id is None:
            return JSONResponse({"error": "insufficient funds"}, 402)
        return JSONResponse({"id": transfer_id, **order}, 201)

    return Starlette(routes=[Route("/transfers", create_transfer, methods=["POST"])])


def plain_application(pool):
    return application(lambda request, order: move_money(pool, order))


def redis_client(url, size):
    from redis.asyncio import BlockingConnectionPool, Redis

    return Redis.from_pool(BlockingConnectionPool.from_url(url, max_connections=size))


async def unprotected(postgres_url):
    return plain_application(await asyncpg.create_pool(postgres_url, **pool_options()))


async def onceward_middleware(postgres_url):
    from onceward import AsyncOnceward
    from onceward.web.asgi import IdempotencyMiddleware

    pool = await asyncpg.create_pool(postgres_url, **pool_options())
    once = AsyncOnceward(pool)
    await once.migrate()
    return IdempotencyMiddleware(
        plain_application(pool), once=once, scope=lambda _: "bench", effects="database"
    )


async def behind_idemkit(postgres_url, backend, **options):
    from idemkit import HttpConfig, IdempotencyMiddleware

    config = HttpConfig(scope_mode="single_tenant", **options)
    return IdempotencyMiddleware(await unprotected(postgres_url), backend=backend, config=config)


async def idemkit_postgres(postgres_url, **options):
    from idemkit.backends.postgres import PostgresBackend, init_pg

    await init_pg(postgres_url)
    # A pool of its own, with one more connection for its notifications.
    backend = PostgresBackend.from_url(postgres_url, **pool_options(POOL_SIZE + 1))
    return await behind_idemkit(postgres_url, backend, **options)


async def idemkit_redis(postgres_url, redis_url):
    from idemkit import RedisBackend

    return await behind_idemkit(postgres_url, RedisBackend(redis_client(redis_url, POOL_SIZE + 1)))


async def idempotency_kit_redis(postgres_url, redis_url):
    from idempotency_kit import (
        AsyncIdempotencyCoordinator,
        IdempotencyDomainService,
        JsonResultAdapter,
        fingerprint_of,
    )
    from idempotency_kit.infra.storage.redis.aio import RedisAsyncIdempotencyRepository

    pool = await asyncpg.create_pool(postgres_url, **pool_options())
    records = RedisAsyncIdempotencyRepository(redis_client(redis_url, POOL_SIZE))
    coordinate = AsyncIdempotencyCoordinator(records, IdempotencyDomainService()).coordinate
    as_json = JsonResultAdapter()

    def execute(request, order):
        key, fingerprint = request.headers["idempotency-key"], fingerprint_of(order=order)
        return coordinate(
            "transfer", key, None, as_json, move_money, pool, order, idempotency_fingerprint=fingerprint
        )

    return application(execute)


async def dbos(postgres_url):
    """The key is the workflow's id, and its one step runs the same statements in a DBOS transaction."""
    from dbos import DBOS, SetWorkflowID

    source = await dbos_datasource(postgres_url)

    async def move_money_step(order):
        connection = await source.sql_session().connection()
        run = connection.exec_driver_sql
        if not (await run(DEBIT, (order["from"], order["amount"]))).rowcount:
            return None
        await run(CREDIT, (order["to"], order["amount"]))
        return (await run(RECORD, (order["from"], order["to"], order["amount"]))).scalar_one()

    @DBOS.workflow()
    async def transfer(order):
        # The others' isolation level, in place of its stricter default.
        return await source.run_tx_step_async({"isolation_level": "READ COMMITTED"}, move_money_step, order)

    async def execute(request, order):
        with SetWorkflowID(request.headers["idempotency-key"]):
            return await transfer(order)

    DBOS.launch()
    return application(execute)


async def dbos_datasource(postgres_url):
    """Configure DBOS, without telemetry or a ping per checkout. The caller adds workflows and launches it."""
    from dbos import DBOS, AsyncSQLAlchemyDatasource
    from sqlalchemy.ext.asyncio import create_async_engine

    pooling = {"pool_size": POOL_SIZE, "max_overflow": 0, "pool_pre_ping": False}
    DBOS(
        config={
            "name": "bench",
            "system_database_url": postgres_url,
            "db_engine_kwargs": pooling,
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    engine = create_async_engine(postgres_url.replace("postgresql:", "postgresql+asyncpg:", 1), **pooling)
    return await AsyncSQLAlchemyDatasource.create(postgres_url, engine=engine)


BUILDERS = {
    "unprotected": unprotected,
    "onceward-middleware": onceward_middleware,
    "idemkit-postgres": idemkit_postgres,
    # Its optional cache in the process holds every key of the replay load: the best case for it.
    "idemkit-postgres-cached": partial(idemkit_postgres, use_local_cache=True),
    "idemkit-redis": idemkit_redis,
    "idempotency-kit-redis": idempotency_kit_redis,
    "dbos": dbos,
}


async def serve(contestant, port, *urls):
    app = await BUILDERS[contestant](*urls)
    config = uvicorn.Config(app, port=int(port), http="httptools", access_log=False, log_level="warning")
    await uvicorn.Server(config).serve()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
