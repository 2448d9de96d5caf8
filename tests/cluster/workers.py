"""One worker on each PostgreSQL driver, set up for several hosts as docs/deployment.md says."""

import asyncio
from urllib.parse import urlsplit

from onceward import AsyncOnceward
from tests.library.drivers import DRIVERS, Process

FOR_ANY = "?target_session_attrs=read-write"
FOR_LIBPQ = f"{FOR_ANY}&connect_timeout=2"


def for_sqlalchemy(url):
    """It takes several hosts only in the query."""
    parts = urlsplit(url)
    user, _, hosts = parts.netloc.rpartition("@")
    query = "&".join([*(f"host={host}" for host in hosts.split(",")), parts.query])
    return parts._replace(netloc=f"{user}@", query=query).geturl()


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
    urls["asyncpg"] = url + FOR_ANY
    urls["sqlalchemy-asyncpg"] = for_sqlalchemy(url + FOR_ANY)
    urls |= dict.fromkeys(["sqlalchemy-psycopg", "sqlalchemy-psycopg2"], for_sqlalchemy(url + FOR_LIBPQ))
    workers = {name: await open_worker(name, each, stack, **options) for name, each in urls.items()}
    await workers["asyncpg-url"].migrate()
    await workers["asyncpg-url"].sql("CREATE TABLE IF NOT EXISTS effects (name text NOT NULL)")
    return workers


async def on_each(workers, action):
    """What `action(name, worker)` gives or raises for each of them, all at once."""
    results = await asyncio.gather(*(action(*each) for each in workers.items()), return_exceptions=True)
    return dict(zip(workers, results, strict=True))
