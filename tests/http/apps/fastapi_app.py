"""FastAPI on SQLAlchemy, sync or async. Authentication queries the handler's own session, unless CACHED."""

import contextlib
import os
from inspect import isawaitable
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from onceward import AsyncOnceward, Onceward
from onceward.web.fastapi import Idempotency
from tests.http.apps.engines import AsyncSessionHandler, SessionHandler, make_engine
from tests.http.apps.starlette_app import refuse, respond
from tests.http.contract import KNOWN_CALLERS, OPTIONS, ROUTES, caller_query, play, play_async

ASYNC = os.environ["KIND"] == "async"
engine = make_engine(asynchronous=ASYNC)
once = (AsyncOnceward if ASYNC else Onceward)(engine, **OPTIONS)


def authenticated(caller):
    if caller is None:
        raise HTTPException(401)
    return caller


def cached(request):
    return KNOWN_CALLERS.get(request.headers.get("authorization")) if os.environ.get("CACHED") else None


def query(request):
    return text(caller_query(request.headers.get("authorization")))


if ASYNC:

    async def get_session():
        async with AsyncSession(engine) as session:
            yield session

    async def caller(request: Request, session: Annotated[AsyncSession, Depends(get_session)]):
        return cached(request) or authenticated(await session.scalar(query(request)))

    async def endpoint(request: Request, session: Annotated[AsyncSession, Depends(get_session)]):
        return respond(await play_async(AsyncSessionHandler(once, session, refuse), request.headers))

else:

    def get_session():
        with Session(engine) as session:
            yield session

    def caller(request: Request, session: Annotated[Session, Depends(get_session)]):
        return cached(request) or authenticated(session.scalar(query(request)))

    def endpoint(request: Request, session: Annotated[Session, Depends(get_session)]):
        return respond(play(SessionHandler(once, session, refuse), request.headers))


@contextlib.asynccontextmanager
async def lifespan(app):
    if isawaitable(migrating := once.migrate()):
        await migrating
    yield


app = FastAPI(lifespan=lifespan)
idempotent = Idempotency(app, once, scope=caller, effects="database")
router = APIRouter()
app.post("/open")(endpoint)
for path, options in ROUTES.items():
    router.api_route(path, methods=["POST", "PATCH"])(idempotent(**options)(endpoint))
app.include_router(router)
