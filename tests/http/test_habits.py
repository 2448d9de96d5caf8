"""Small applications in the styles that teams really use."""

import asyncio
from typing import Annotated

import httpx
import pytest
from anyio.to_thread import current_default_thread_limiter
from fastapi import BackgroundTasks, Depends, HTTPException, UploadFile
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import NullPool, StaticPool, create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Route

from onceward import AsyncOnceward, Onceward
from onceward.sqlalchemy import use_connection
from onceward.testing import Endpoint
from onceward.web import flask
from onceward.web.asgi import IdempotencyMiddleware
from tests.http.shop import KEY, note, open_shop
from tests.http.site import assert_fresh, assert_replays
from tests.http.test_fastapi import Api

COUNT = text("SELECT count(*) FROM notes")


async def passing(request, call_next):
    return await call_next(request)


def run_trials(send, effects):
    endpoint = Endpoint(lambda key: send({"Idempotency-Key": key}), effects)
    endpoint.assert_survives_lost_answer()
    endpoint.assert_survives_race()
    endpoint.assert_survives_crash()


@pytest.mark.parametrize("status", [400, 402])
@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_refusal_keeps_what_was_committed_and_nothing_else(request, database, closed, status):
    with open_shop(request.getfixturevalue(f"{database}_url")) as shop:
        api, left_open = Api(shop), Session(shop.engine)

        @api.route()
        def handler(given: api.Session):
            session = given if closed else left_open
            session.execute(note("declined"))
            session.commit()
            session.execute(note("half a transfer"))
            raise HTTPException(status)

        first = api.post()
        assert first.status_code == status
        assert_replays(api.post(), first)
        left_open.close()
        assert shop.notes == ["declined"]


def test_an_upload_behind_middleware_that_runs_in_an_executor(postgres_url):
    with open_shop(postgres_url, poolclass=NullPool) as shop:
        api = Api(shop)
        api.app.add_middleware(BaseHTTPMiddleware, dispatch=passing)
        api.app.add_middleware(GZipMiddleware, minimum_size=1)

        def save(session, name):
            session.execute(note(name))
            session.commit()

        @api.route()
        async def handler(file: UploadFile, session: api.Session):
            name = (await file.read()).decode()
            await asyncio.get_running_loop().run_in_executor(None, save, session, name)
            return {"name": name}

        run_trials(lambda key: api.post(headers=key, files={"file": b"invoice"}), lambda: len(shop.notes))


def test_a_test_can_override_the_session_with_a_database_in_memory(shop):
    api = Api(shop)
    api.writes()
    engine = create_engine("sqlite://", connect_args={"check_same_thread": False}, poolclass=StaticPool)
    once = Onceward(engine)
    once.migrate()
    api.idempotent.init_app(api.app, once)
    with engine.connect() as connection, connection.begin(), use_connection(once, connection):
        session = Session(connection, join_transaction_mode="create_savepoint")
        session.execute(text("CREATE TABLE notes (note text)"))
        session.commit()

        def get_session():
            yield session
            session.commit()

        api.app.dependency_overrides[api.get_session] = get_session
        run_trials(lambda key: api.post(headers=key), lambda: session.scalar(COUNT))
        session.close()
    engine.dispose()
    assert shop.notes == []


@pytest.mark.parametrize("database", ["memory", "postgres"])
def test_a_flask_test_can_keep_its_application_context_open(request, database):
    app, db = Flask(__name__), SQLAlchemy()
    url = "sqlite://" if database == "memory" else request.getfixturevalue("postgres_url")
    app.config["SQLALCHEMY_DATABASE_URI"] = url.replace("postgresql:", "postgresql+psycopg:")
    db.init_app(app)
    with app.app_context():
        once = Onceward(db.engine)
        once.migrate()
        idempotent = flask.Idempotency(app, once, scope=lambda: "ann", effects="database")

        @app.post("/")
        @idempotent
        def pay():
            db.session.execute(note("paid"))
            db.session.commit()
            return {"notes": db.session.scalar(COUNT)}, 201

        db.session.execute(text("CREATE TABLE notes (note text)"))
        db.session.commit()
        run_trials(lambda key: app.test_client().post("/", headers=key), lambda: db.session.scalar(COUNT))
        db.session.remove()
        db.engine.dispose()


@pytest.mark.parametrize("style", ["task", "background"])
async def test_follow_up_work_that_starts_before_the_commit_is_not_lost(postgres_url, style):
    with open_shop(postgres_url) as shop:
        engine, tasks = create_async_engine(shop.url), []

        async def write(what):
            async with engine.begin() as connection:
                await connection.execute(note(what))

        async def pay(request):
            await write("paid")
            if style == "task":
                tasks.append(asyncio.create_task(write("receipt")))
                return JSONResponse({}, 201)
            return JSONResponse({}, 201, background=BackgroundTask(write, "receipt"))

        app = Starlette(
            routes=[Route("/", pay, methods=["POST"])],
            middleware=[Middleware(BaseHTTPMiddleware, dispatch=passing)],
        )
        app = IdempotencyMiddleware(
            app, once=AsyncOnceward(engine), scope=lambda _: "ann", effects="database"
        )
        try:
            async with httpx.AsyncClient(
                transport=httpx.ASGITransport(app), base_url="http://shop"
            ) as client:
                first = await client.post("/", headers=KEY)
                assert_fresh(first)
                assert_replays(await client.post("/", headers=KEY), first)
            await asyncio.gather(*tasks)
        finally:
            await engine.dispose()
        assert shop.notes == ["paid", "receipt"]


@pytest.mark.parametrize("status", [403, 422, 429])
def test_what_authentication_commits_does_not_pin_a_refusal_before_the_handler(shop, status):
    refusals = [HTTPException(status, headers={"Retry-After": "1"} if status == 429 else None)]

    def caller():
        with shop.engine.begin() as connection:
            connection.execute(note("last seen"))
        return "ann"

    def limit():
        if refusals:
            raise refusals.pop()

    api = Api(shop, scope=caller)

    @api.route()
    def handler(session: api.Session, _: Annotated[None, Depends(limit)]):
        session.execute(note("paid"))

    assert api.post().status_code == status
    assert_fresh(api.post())
    assert shop.notes == ["last seen", "last seen", "paid"]


@pytest.mark.parametrize("commits", [True, False])
def test_a_background_task_on_the_requests_session_leaks_nothing_and_loses_nothing_unsaid(
    shop, caplog, commits
):
    api = Api(shop)

    def task(session):
        session.execute(note("receipt"))
        if commits:
            session.commit()
            session.scalar(COUNT)

    @api.route()
    def handler(session: api.Session, tasks: BackgroundTasks):
        session.execute(note("paid"))
        tasks.add_task(task, session)

    for number in (1, 2):  # the second begins its transaction later
        assert_fresh(api.post(headers={"Idempotency-Key": str(number)}))
        assert shop.engine.pool.checkedout() == 0
        assert shop.notes.count("receipt") == number * commits
        assert caplog.text.count("commit in the task") == number * (not commits)


async def test_requests_that_wait_for_a_row_leave_a_thread_to_the_one_that_has_it(postgres_url):
    """FastAPI takes a thread again to check a sync endpoint's answer, when the row is still locked."""
    current_default_thread_limiter().total_tokens = 4
    with open_shop(postgres_url, pool_size=20) as shop:
        with shop.engine.begin() as connection:
            connection.execute(note(""))
        api = Api(shop)

        @api.route()
        def handler(session: api.Session) -> dict[str, int]:
            session.execute(text("UPDATE notes SET note = note || 'x'"))
            session.commit()
            return {}

        transport = httpx.ASGITransport(api.app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://shop") as client:
            sent = (client.post("/", headers={"Idempotency-Key": f"{number}"}) for number in range(16))
            assert [answer.status_code for answer in await asyncio.gather(*sent)] == [201] * 16
        assert shop.notes == ["x" * 16]
