"""A two-step operation behind `POST /transfers`: call a provider, then move the money in a transaction.

    python -m bench.apps.steps CONTESTANT PORT POSTGRES_URL

The provider answers at once, so that only the cost of making the steps durable is measured.
"""

import sys

import asyncpg
import uvloop

from bench.apps import asgi
from bench.apps.asgi import CREDIT, DEBIT, POOL_SIZE, RECORD, application, dbos_datasource, pool_options


async def charge(key):
    return {"charge": key}


async def move_on_asyncpg(connection, order):
    if await connection.execute(DEBIT, order["from"], order["amount"]) == "UPDATE 0":
        return None
    await connection.execute(CREDIT, order["to"], order["amount"])
    return await connection.fetchval(RECORD, order["from"], order["to"], order["amount"])


async def move_on_sqlalchemy(connection, order):
    run = connection.exec_driver_sql
    if not (await run(DEBIT, (order["from"], order["amount"]))).rowcount:
        return None
    await run(CREDIT, (order["to"], order["amount"]))
    return (await run(RECORD, (order["from"], order["to"], order["amount"]))).scalar_one()


async def onceward_on(db, move):
    from onceward import AsyncOnceward

    once = AsyncOnceward(db)
    await once.migrate()

    @once.steps("transfer")
    async def transfer(op, order):
        await op.call("charge", charge)
        return await op.atomic("move", lambda connection: move(connection, order))

    async def execute(request, order):
        return (await transfer(scope="bench", key=request.headers["idempotency-key"], payload=order)).value

    return application(execute)


async def onceward(postgres_url):
    return await onceward_on(await asyncpg.create_pool(postgres_url, **pool_options()), move_on_asyncpg)


async def onceward_sqlalchemy(postgres_url):
    """On the engine that DBOS's transactions use."""
    from sqlalchemy.ext.asyncio import create_async_engine

    url = postgres_url.replace("postgresql:", "postgresql+asyncpg:", 1)
    return await onceward_on(
        create_async_engine(url, pool_size=POOL_SIZE, max_overflow=0), move_on_sqlalchemy
    )


async def dbos(postgres_url):
    from dbos import DBOS, SetWorkflowID

    source = await dbos_datasource(postgres_url)
    charge_step = DBOS.step()(charge)

    async def move_step(order):
        return await move_on_sqlalchemy(await source.sql_session().connection(), order)

    @DBOS.workflow()
    async def transfer(order):
        await charge_step(DBOS.workflow_id)
        return await source.run_tx_step_async({"isolation_level": "READ COMMITTED"}, move_step, order)

    async def execute(request, order):
        with SetWorkflowID(request.headers["idempotency-key"]):
            return await transfer(order)

    DBOS.launch()
    return application(execute)


BUILDERS = {"onceward-steps": onceward, "onceward-steps-sqlalchemy": onceward_sqlalchemy, "dbos-steps": dbos}

if __name__ == "__main__":
    asgi.BUILDERS.update(BUILDERS)
    uvloop.run(asgi.serve(*sys.argv[1:]))
