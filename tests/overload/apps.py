"""The service's POST /transfers, as an application would write it. The Authorization header is the tenant."""

import os
from typing import Annotated

from fastapi import FastAPI, Header, Request
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from onceward import AsyncOnceward
from onceward.web.asgi import IdempotencyMiddleware
from onceward.web.fastapi import Idempotency

# So patient that whatever starves stays starved.
once = AsyncOnceward(os.environ["DATABASE_URL"], lock_timeout=600, queue_timeout=600, wait=600)


async def transfer(request: Request):
    order, tenant = await request.json(), request.headers["authorization"]
    async with once.transaction() as conn:
        await conn.execute("UPDATE accounts SET uses = uses + 1 WHERE id = $1", order["from"])
        insert = "INSERT INTO ledger_transfers (tenant, amount) VALUES ($1, $2) RETURNING id"
        return JSONResponse({"id": await conn.fetchval(insert, tenant, order["amount"])}, 201)


def middleware():
    return IdempotencyMiddleware(
        Starlette(routes=[Route("/transfers", transfer, methods=["POST"])]),
        once=once,
        scope=lambda asgi: dict(asgi["headers"])[b"authorization"].decode(),
        effects="database",
    )


def fastapi():
    async def tenant(authorization: Annotated[str, Header()]):
        return authorization

    app = FastAPI()
    app.post("/transfers")(Idempotency(app, once, scope=tenant, effects="database")(transfer))
    return app
