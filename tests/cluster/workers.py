"""One worker on each PostgreSQL driver, set up for several hosts as docs/deployment.md says."""

import asyncio

from onceward import AsyncOnceward
from tests.library.drivers import DRIVERS, Process

FOR_LIBPQ = "?target_session_attrs=read-write&connect_timeout=2"


async def open_worker(name, url, stack, size=3, **options):
    if name == "psycopg-async-url":
        kind, db = AsyncOnceward, url.replace("postgresql:", "postgresql+psycopg:")
    else:
        kind, db = await DRIVERS[name][1](url, size, stack)
    worker = Process(kind(db, pool_size=size, **options), db)
    stack.push_async_callback(worker.close)
    return worker


async def open_workers(url, stack, **options):
    urls = dict.fromkeys(["asyncpg-url", "psycopg-url", "psycopg-async-url", "psycopg-index"], url)
    urls |= dict.fromkeys(["psycopg", "psycopg-async"], url + FOR_LIBPQ)
    workers = {name: await open_worker(name, each, stack, **options) for name, each in urls.items()}
    await workers["asyncpg-url"].migrate()
    await workers["asyncpg-url"].sql("CREATE TABLE IF NOT EXISTS effects (name text NOT NULL)")
    return workers


async def on_each(workers, action):
    """What `action(name, worker)` gives or raises for each of them, all at once."""
    results = await asyncio.gather(*(action(*each) for each in workers.items()), return_exceptions=True)
    return dict(zip(workers, results, strict=True))
