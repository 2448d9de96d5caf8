"""One route in each framework: `python -m tests.queues.frameworks NAME DATABASE_URL`.

The route writes an order and emits its event, and fails afterwards unless its path is /keep. This prints
the answers to a few requests, the orders, and what a relay then sends.
"""

import asyncio
import json
import sys

import httpx
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.orm import Session

from onceward import AsyncOnceward, Onceward

PATHS = ["/fail", "/keep", "/keep"]
INSERT = "INSERT INTO orders VALUES (1)"
OPTIONS = {"scope": lambda: "alice", "effects": "database"}


def engine_for(url):
    driver = {"sqlite": "pysqlite", "postgresql": "psycopg", "mysql": "pymysql"}[url.drivername]
    return create_engine(url.set(drivername=f"{url.drivername}+{driver}"))


def finish(outcome):
    if outcome != "keep":
        raise ZeroDivisionError
    return {}


def place(once, engine, outcome):
    with Session(engine) as session:
        session.execute(text(INSERT))
        once.outbox.emit("undone")
        session.rollback()
        session.execute(text(INSERT))
        session.commit()
        session.execute(text("SELECT 1"))  # closing this reader must not take the event with it
        once.outbox.emit("placed", outcome)
    return finish(outcome)


async def ask(app):
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
        return [(await client.post(path, headers={"Idempotency-Key": "k"})).status_code for path in PATHS]


def ask_client(client):
    return [client.post(path, headers={"Idempotency-Key": "k"}).status_code for path in PATHS]


def starlette(url, once, engine):
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    from onceward.web.asgi import IdempotencyMiddleware
    from tests.library.drivers import run_sql

    async def main():
        async with AsyncOnceward(str(url)) as once:

            async def route(request):
                async with once.transaction() as conn:
                    await run_sql(conn, INSERT)
                await once.outbox.emit("placed", request.path_params["outcome"])
                return JSONResponse(finish(request.path_params["outcome"]))

            app = Starlette(routes=[Route("/{outcome}", route, methods=["POST"])])
            return await ask(
                IdempotencyMiddleware(app, once=once, scope=lambda _: "alice", effects="database")
            )

    return once, asyncio.run(main())


def fastapi(url, once, engine):
    from fastapi import FastAPI

    from onceward.web.fastapi import Idempotency

    app = FastAPI()
    idempotent = Idempotency(app, once, **OPTIONS)

    @app.post("/{outcome}")
    @idempotent
    def route(outcome: str):
        return place(once, engine, outcome)

    return once, asyncio.run(ask(app))


def flask(url, once, engine):
    from flask import Flask

    from onceward.web.flask import Idempotency

    app = Flask(__name__)
    idempotent = Idempotency(app, once, **OPTIONS)

    @app.post("/<outcome>")
    @idempotent
    def route(outcome):
        return place(once, engine, outcome)

    return once, ask_client(app.test_client())


urlpatterns = []


def django(url, once, engine):
    import django
    import pymysql
    from django.conf import settings

    pymysql.install_as_MySQLdb()
    database = {"NAME": url.database, "USER": url.username, "HOST": url.host, "PORT": url.port}
    settings.configure(
        ALLOWED_HOSTS=["testserver"],
        DATABASES={
            "default": {
                "ENGINE": f"django.db.backends.{url.drivername.replace('sqlite', 'sqlite3')}",
                **{name: value for name, value in database.items() if value},
            }
        },
        INSTALLED_APPS=["onceward.web.django"],
        ONCEWARD={"SCOPE": lambda request: "alice", "EFFECTS": "database"},
        ROOT_URLCONF=__name__,
        SECRET_KEY="test",
    )
    django.setup()

    from django.db import connection, transaction
    from django.http import JsonResponse
    from django.test import Client
    from django.urls import path

    from onceward.web.django import get_onceward, idempotent

    once = get_onceward()

    def emit_and_undo():
        with transaction.atomic():
            once.outbox.emit("undone")
            transaction.set_rollback(True)

    @idempotent
    def route(request, outcome):
        emit_and_undo()
        connection.cursor().execute(INSERT)
        once.outbox.emit("placed", outcome)
        return JsonResponse(finish(outcome))

    urlpatterns.append(path("<outcome>", route))
    emit_and_undo()  # in the application's own transaction, outside any request
    return once, ask_client(Client(raise_request_exception=False))


if __name__ == "__main__":
    url = make_url(sys.argv[2])
    engine = engine_for(url)
    with engine.begin() as conn:
        conn.execute(text("CREATE TABLE orders (id integer)"))
    once = Onceward(engine)
    once.migrate()
    once, statuses = globals()[sys.argv[1]](url, once, engine)
    sent = []
    once.outbox.relay(lambda event: sent.append([event.type, event.data])).drain()
    with engine.connect() as conn:
        print(json.dumps([statuses, conn.scalar(text("SELECT COUNT(*) FROM orders")), sent]))
