"""A route with external effects. The request says how its handler ends."""

import asyncio
import os
import signal

from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from onceward import AsyncOnceward, InFlight, PreconditionFailed
from onceward.web.asgi import IdempotencyMiddleware
from tests.library.drivers import run_sql


def application(once, **options):
    async def pay(request):
        order = await request.json()
        sql = "INSERT INTO effects (name) VALUES ('paid')"
        if isinstance(once, AsyncOnceward):
            await once.atomic(lambda conn: run_sql(conn, sql))
        else:
            await asyncio.to_thread(once.atomic, lambda conn: asyncio.run(run_sql(conn, sql)))
        match order.get("then"):
            case "SIGKILL" | "SIGSTOP" as name:
                signal.raise_signal(signal.Signals[name])
            case "raise":
                raise ZeroDivisionError
            case "in-flight":
                raise InFlight("Some other key is busy.")
            case "stale":
                raise PreconditionFailed("It changed.")
            case "stream":
                return StreamingResponse(iter([b"a", b"b"]))
        return JSONResponse({"pid": os.getpid()}, order.get("status", 201), order.get("headers"))

    app = Starlette(routes=[Route("/pay", pay, methods=["POST"])])
    return IdempotencyMiddleware(app, once=once, scope=lambda asgi: "alice", effects="external", **options)


def served():
    return application(AsyncOnceward(os.environ["DATABASE_URL"]), lease=0.3)
