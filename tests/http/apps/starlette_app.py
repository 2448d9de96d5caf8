"""Starlette under the ASGI middleware. The handler takes its own connection from the protected pool."""

import asyncio
import contextlib
import os
import time

import asyncpg
import psycopg_pool
from sqlalchemy.ext.asyncio import AsyncSession
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from onceward import AsyncOnceward, Onceward
from onceward.web.asgi import IdempotencyMiddleware
from tests.http.apps.engines import AsyncSessionHandler, make_engine
from tests.http.contract import DATABASE_URL, OPTIONS, POOL_SIZE, ROUTES, caller_query, play, play_async

DRIVER = os.environ.get("DRIVER")


class Undo(Exception):
    pass


def refuse(status):
    raise HTTPException(status)


class Handler:
    refuse = staticmethod(refuse)

    def __init__(self, once):
        self.on_commit, self.mark_final, self.preconditions = (
            once.on_commit,
            once.mark_final,
            once.preconditions,
        )


class SyncHandler(Handler):
    sleep = staticmethod(time.sleep)

    def __init__(self, once, pool):
        super().__init__(once)
        self.pool, self.stack, self.connection = pool, contextlib.ExitStack(), None

    def sql(self, statement):
        self.connection = self.connection or self.stack.enter_context(self.pool.connection())
        cursor = self.connection.execute(statement)
        return cursor.fetchall() if cursor.description else []

    def commit(self):
        self.connection = None
        self.stack.close()

    def rollback(self):
        self.connection = None
        with contextlib.suppress(Undo), self.stack:
            raise Undo


class AsyncHandler(Handler):
    sleep = staticmethod(asyncio.sleep)

    def __init__(self, once, pool, protected):
        super().__init__(once)
        self.once, self.pool, self.protected = once, pool, protected
        self.stack, self.connection = contextlib.AsyncExitStack(), None

    async def sql(self, statement):
        if DRIVER == "asyncpg":
            if not self.connection:
                self.connection = await self.stack.enter_async_context(self.pool.acquire())
                await self.stack.enter_async_context(self.connection.transaction())
            return await self.connection.fetch(statement)
        if not self.protected:
            reads = statement.startswith("SELECT")
            return await self.once.atomic(lambda conn: conn.execute_fetchall(statement), read_only=reads)
        self.connection = self.connection or await self.stack.enter_async_context(self.once.transaction())
        return await self.connection.execute_fetchall(statement)

    async def commit(self):
        self.connection = None
        await self.stack.aclose()

    async def rollback(self):
        self.connection = None
        with contextlib.suppress(Undo):
            async with self.stack:
                raise Undo


def respond(reply):
    if reply.streamed:
        return StreamingResponse(iter([reply.body]), reply.status, reply.headers)
    return Response(reply.body, reply.status, reply.headers)


def build(once, pool):
    async def perform(headers, protected):
        if DRIVER == "sqlalchemy":
            async with AsyncSession(pool) as session:
                return await play_async(AsyncSessionHandler(once, session, refuse), headers)
        if DRIVER == "psycopg-sync":
            return await run_in_threadpool(play, SyncHandler(once, pool), headers)
        return await play_async(AsyncHandler(once, pool, protected), headers)

    async def endpoint(request):
        return respond(await perform(request.headers, request.url.path not in ("/open", "/external")))

    def query_sync(statement):
        with pool.connection() as connection:
            return connection.execute(statement).fetchall()

    async def query(statement):
        if DRIVER == "sqlalchemy":
            async with pool.connect() as connection:
                return (await connection.exec_driver_sql(statement)).all()
        if DRIVER == "psycopg-sync":
            return await asyncio.to_thread(query_sync, statement)
        if DRIVER == "asyncpg":
            return await pool.fetch(statement)
        return await once.atomic(lambda conn: conn.execute_fetchall(statement), read_only=True)

    def authentication(app):
        async def authenticate(scope, receive, send):
            rows = await query(caller_query(Headers(scope=scope).get("authorization")))
            scope["user"] = rows and rows[0][0]
            await (app if rows else Response(status_code=401))(scope, receive, send)

        return authenticate

    def protected(path, options):
        common = {"once": once, "scope": lambda asgi: asgi["user"], "effects": "database"}
        inner = Starlette(routes=[Route(path, endpoint, methods=["POST", "PATCH"])])
        layers = [Middleware(authentication), Middleware(IdempotencyMiddleware, **common | options)]
        return Route(path, inner, methods=["POST", "PATCH"], middleware=layers)

    return [Route("/open", endpoint, methods=["POST"]), *map(protected, ROUTES, ROUTES.values(), strict=True)]


@contextlib.asynccontextmanager
async def lifespan(app):
    if DRIVER == "psycopg-sync":
        pool = psycopg_pool.ConnectionPool(DATABASE_URL, min_size=POOL_SIZE, open=True)
        once = Onceward(pool, **OPTIONS)
        once.migrate()
    else:
        pool = make_engine(asynchronous=True) if DRIVER == "sqlalchemy" else None
        if DRIVER == "asyncpg":
            pool = await asyncpg.create_pool(DATABASE_URL, min_size=0, max_size=POOL_SIZE)
        once = AsyncOnceward(pool or DATABASE_URL, **OPTIONS)
        await once.migrate()
    app.router.routes += build(once, pool)
    yield


app = Starlette(lifespan=lifespan)
