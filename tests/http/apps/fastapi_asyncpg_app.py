"""FastAPI on an asyncpg pool that the lifespan makes. Authentication queries the same pool."""

import contextlib

import asyncpg
from fastapi import FastAPI, HTTPException, Request

from onceward import AsyncOnceward
from onceward.web.fastapi import Idempotency
from tests.http.apps.starlette_app import AsyncHandler, respond
from tests.http.contract import DATABASE_URL, OPTIONS, POOL_SIZE, ROUTES, caller_query, play_async


@contextlib.asynccontextmanager
async def lifespan(app):
    async with asyncpg.create_pool(DATABASE_URL, min_size=0, max_size=POOL_SIZE) as pool:
        once = AsyncOnceward(pool, **OPTIONS)
        await once.migrate()
        idempotent.init_app(app, once)
        yield {"pool": pool, "once": once}


async def caller(request: Request):
    found = await request.state.pool.fetchval(caller_query(request.headers.get("authorization")))
    if found is None:
        raise HTTPException(401)
    return found


async def endpoint(request: Request):
    handler = AsyncHandler(request.state.once, request.state.pool, protected=True)
    return respond(await play_async(handler, request.headers))


app = FastAPI(lifespan=lifespan)
idempotent = Idempotency(app, scope=caller, effects="database")
app.post("/open")(endpoint)
for path, options in ROUTES.items():
    app.api_route(path, methods=["POST", "PATCH"])(idempotent(**options)(endpoint))
