"""What is particular to ASGI: cancellation, lifespans, and applications that go on after they answer."""

import asyncio
import threading

import httpx
import pytest
from fastapi import FastAPI
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient

from onceward import AsyncOnceward, SetupError
from onceward.core import http
from onceward.web.asgi import IdempotencyMiddleware
from onceward.web.fastapi import Idempotency
from tests.http.shop import KEY, note, open_shop
from tests.http.site import assert_fresh, assert_problem, assert_replays

SETTINGS = {"scope": lambda _: "ann", "effects": "database"}


def protect(once, endpoint, **options):
    app = Starlette(routes=[Route("/", endpoint, methods=["POST", "PUT"])])
    return IdempotencyMiddleware(app, once=once, **SETTINGS, **options)


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


@pytest.mark.parametrize("adapter", ["middleware", "fastapi"])
async def test_cancelled_requests_give_back_their_connections_and_keys(postgres_url, adapter):
    with open_shop(postgres_url) as shop:
        engine = create_async_engine(
            postgres_url.replace("postgresql:", "postgresql+asyncpg:"), max_overflow=0
        )
        once, querying, slow = AsyncOnceward(engine, wait=30), asyncio.Semaphore(0), [True]

        async def endpoint():
            async with engine.begin() as connection:
                await connection.execute(note("x"))
                if slow:
                    querying.release()
                    await connection.execute(text("SELECT pg_sleep(60)"))
            return Response(status_code=201)

        async def starlette_endpoint(request):
            return await endpoint()

        app = protect(once, starlette_endpoint) if adapter == "middleware" else FastAPI()
        if adapter == "fastapi":
            app.post("/")(Idempotency(app, once, scope=lambda: "ann", effects="database")(endpoint))
        async with client_of(app) as client:

            def send_all():
                keys = [{"Idempotency-Key": str(number)} for number in range(50)]
                return [asyncio.create_task(client.post("/", headers=key)) for key in keys]

            cancelled = send_all()
            for _ in range(4):
                await querying.acquire()
            for task in cancelled:
                task.cancel()
            await asyncio.wait(cancelled)
            slow.clear()
            for answer in await asyncio.gather(*send_all()):
                assert_fresh(answer)
        assert (engine.pool.checkedout(), len(shop.notes)) == (0, 50)
        await engine.dispose()


def test_a_background_task_runs_once_after_the_commit_and_not_after_a_rollback(shop):
    seen = []

    def task():
        seen.append(shop.notes)
        raise RuntimeError("Scripted failure")

    def endpoint(request):
        with shop.engine.begin() as connection:
            connection.execute(note("handler"))
        return Response(status_code=int(request.headers["status"]), background=BackgroundTask(task))

    client = TestClient(protect(shop.once, endpoint), raise_server_exceptions=False)
    answers = [client.post("/", headers={**KEY, "status": each}) for each in ("503", "412", "201", "201")]
    assert [each.status_code for each in answers] == [503, 412, 201, 201]
    assert seen == [["handler"]]


def test_methods_and_requests_can_be_chosen(shop):
    def only(scope):
        return not scope["query_string"]

    client = TestClient(protect(shop.once, lambda _: Response(), methods=["put"], only=only))
    assert_problem(client.put("/"), 400, "missing-key")
    assert (client.post("/").status_code, client.put("/?exempt").status_code) == (200, 200)


def test_a_routers_404_leaves_the_key_free(shop):
    client = TestClient(protect(shop.once, lambda _: Response()))
    assert_fresh(client.post("/typo", headers=KEY), 404)
    assert_fresh(client.post("/", headers=KEY), 200)


async def test_only_large_bodies_are_fingerprinted_off_the_event_loop(shop, monkeypatch):
    threads, fingerprint = [], http.fingerprint_request

    def watched(*args, **options):
        threads.append(threading.current_thread())
        return fingerprint(*args, **options)

    monkeypatch.setattr(http, "fingerprint_request", watched)
    async with client_of(protect(shop.once, lambda _: Response())) as client:
        await client.post("/", headers={"Idempotency-Key": "small"}, json=[0])
        first = await client.post("/", headers=KEY, json=[0] * 100_000)
        assert_replays(await client.post("/", headers=KEY, json=[0] * 100_000), first)
    assert [each is threading.current_thread() for each in threads] == [True, False, False]


async def test_a_body_of_undeclared_length_is_refused_at_the_limit(shop):
    async def endless():
        while True:
            yield b"x" * 100

    async with client_of(protect(shop.once, lambda _: Response(), max_body_bytes=1000)) as client:
        assert_problem(await client.post("/", headers=KEY, content=endless()), 413, "request-too-large")


def test_a_missing_table_stops_the_application(sqlite_url):
    with open_shop(sqlite_url, migrated=False) as shop:
        app = protect(shop.once, lambda _: Response())
        with pytest.raises(SetupError, match="migrate"), TestClient(app):
            pass
