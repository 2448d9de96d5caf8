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


PAIRS = [
    Pair("asgi-asyncpg", "postgres", asgi("starlette_app", DRIVER="asyncpg")),
    Pair("asgi-psycopg-sync", "postgres", asgi("starlette_app", DRIVER="psycopg-sync")),
    Pair("asgi-sqlite", "sqlite", asgi("starlette_app", DRIVER="url")),
]
