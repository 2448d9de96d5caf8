"""The applications under test, each on a database. `pytest tests/http -k NAME` runs one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tests.support.processes import Process, gunicorn, uvicorn


@dataclass(frozen=True)
class Pair:
    name: str
    database: str  # "sqlite", "postgres" or "mysql"
    server: Callable[..., Process]  # takes env=
    # Django rolls back under a raised error even what the view committed.
    raising_keeps_commits: bool = True


def asgi(module, **settings):
    return lambda env: uvicorn(f"tests.http.apps.{module}:app", env={**env, **settings})


def wsgi(module, **settings):
    start = partial(gunicorn, f"tests.http.apps.{module}:app", "--threads", 16)
    return lambda env: start(env={**env, **settings})


DATABASES = ("postgres", "sqlite", "mysql")
PAIRS = [
    Pair("asgi-asyncpg", "postgres", asgi("starlette_app", DRIVER="asyncpg")),
    Pair("asgi-psycopg-sync", "postgres", asgi("starlette_app", DRIVER="psycopg-sync")),
    Pair("asgi-sqlite", "sqlite", asgi("starlette_app", DRIVER="url")),
    *(
        Pair(f"asgi-sqlalchemy-{each}", each, asgi("starlette_app", DRIVER="sqlalchemy"))
        for each in DATABASES
    ),
    *(
        Pair(f"fastapi-{kind}-{each}", each, asgi("fastapi_app", KIND=kind))
        for kind in ("sync", "async")
        for each in DATABASES
    ),
    Pair("fastapi-asyncpg", "postgres", asgi("fastapi_asyncpg_app", DRIVER="asyncpg")),
    Pair("fastapi-cached-postgres", "postgres", asgi("fastapi_app", KIND="async", CACHED="1")),
    *(Pair(f"flask-{each}", each, wsgi("flask_app")) for each in DATABASES),
    Pair("flask-cached-postgres", "postgres", wsgi("flask_app", CACHED="1")),
]
