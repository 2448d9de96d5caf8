"""One transfer under each adapter, beside the same handler unprotected."""

import contextlib
from collections.abc import Iterator
from functools import partial

from bench.harness import Stage, Suite
from bench.suites.http import handler
from bench.transfers import TransferServer, create_books, read_books
from tests.support.processes import gunicorn, uvicorn

STACKS = (
    "fastapi-asyncpg",
    *(
        stack + kind
        for stack in ("fastapi-async", "fastapi-sync", "flask")
        for kind in ("", "-login", "-orm")
    ),
)
THREADS = 4
CREDENTIALS = {"Authorization": "Bearer bench"}


@contextlib.contextmanager
def site(stack: str, protected: bool, stage: Stage) -> Iterator[TransferServer]:
    with stage.postgres.database() as url:
        create_books(url, stage.settings.accounts)
        env = {"STACK": stack, "PROTECTED": "1" if protected else "", "DATABASE_URL": url}
        if stack.startswith("flask"):
            server = gunicorn("bench.apps.adapters:flask_app()", "--threads", THREADS, env=env)
        else:
            server = uvicorn("bench.apps.adapters:fastapi_app", "--factory", env=env)
        with server as process:
            books = partial(read_books, url)
            yield TransferServer(process, stage.settings, books, headers=CREDENTIALS, replays=protected)


CONTESTANTS = {"asgi-plain": partial(handler, "unprotected"), "asgi": partial(handler, "onceward-middleware")}
for each in STACKS:
    CONTESTANTS |= {f"{each}-plain": partial(site, each, False), each: partial(site, each, True)}

SUITE = Suite(
    contestants=CONTESTANTS,
    loads=("spread", "replay"),
    baselines=[],
    controls={name: f"{name}-plain" for name in ("asgi", *STACKS)},
)
