"""Each feature of the library, sync and async, beside a plain `run`."""

import asyncio
from functools import partial

from bench.harness import Stage
from bench.tables import Table
from bench.wide.timing import cost, database, new_key
from onceward import Answer, AsyncOnceward, Event, Item, Message, Onceward
from tests.library.drivers import done

CALLERS = 1000


def _features(once: Onceward | AsyncOnceward) -> dict[str, tuple[int, object]]:
    """By name, how many items a call handles, and the call."""

    def run(work=lambda conn: None, key=None):
        return once.run(work, scope="bench", operation="pay", key=key or new_key())

    def nothing(conn, items):
        return [None] * len(items)

    def batch(size: int):
        return once.run_batch(
            nothing, [Item(scope="bench", operation="pay", key=new_key()) for _ in range(size)]
        )

    def emit(count: int):
        return run(lambda conn: once.outbox.emit_many([Event("paid", {"n": n}) for n in range(count)]))

    def call_out(op, payload):
        return op.call("send", lambda key: None, key_lifetime=None)

    async def await_call_out(op, payload):
        return await call_out(op, payload)

    steps = once.steps("payout")(call_out if isinstance(once, Onceward) else await_call_out)
    consumer, batcher = (
        once.consumer("bills", retention=3600)(lambda conn, message: None),
        once.batcher(nothing),
    )
    large = Answer(200, [], bytes(range(256)) * 4096)
    return {
        "run": (1, run),
        "replay": (1, partial(run, key="repeated")),
        "look_up": (1, partial(once.look_up, scope="bench", operation="pay", key="repeated")),
        "atomic": (1, partial(once.atomic, lambda conn: None)),
        "a result of 1 MiB": (1, partial(run, lambda conn: large)),
        "run_batch of 100": (100, partial(batch, 100)),
        "run_batch of 1,000": (1000, partial(batch, 1000)),
        "batcher, one caller": (1, lambda: batcher.run(Item(scope="bench", operation="pay", key=new_key()))),
        "consumer": (1, lambda: consumer.handle(Message(str(new_key()), None))),
        "run and emit": (1, partial(emit, 1)),
        "run and emit 100": (100, partial(emit, 100)),
        "steps, one call": (1, lambda: steps(scope="bench", key=new_key())),
    }


async def each_feature(stage: Stage) -> None:
    columns = {}
    for name, kind, interface in [
        ("sqlite3", "sqlite", Onceward),
        ("aiosqlite", "sqlite", AsyncOnceward),
        ("psycopg", "postgres", Onceward),
        ("asyncpg", "postgres", AsyncOnceward),
    ]:
        with database(stage, kind) as url:
            once = interface(url)
            await done(once.migrate())
            columns[name] = {
                feature: [figure / items for figure in await cost(call, 0.2, warm_up=2)]
                for feature, (items, call) in _features(once).items()
            }
            await done(once.close())
    table = Table("per item: time / run's (CPU us)", *columns)
    for feature in columns["sqlite3"]:
        table.add(
            feature, *(f"{c[feature][0] / c['run'][0]:.2f} ({c[feature][1]:,.0f})" for c in columns.values())
        )
    table.show()
    await _crowds(stage)


async def _crowds(stage: Stage) -> None:
    table = Table(f"{CALLERS:,} callers at once: CPU us each", "1 tenant", "100", "1,000", "one key")
    with database(stage, "postgres") as url:
        async with AsyncOnceward(url, wait=30) as once:
            await once.migrate()
            batcher = once.batcher(lambda conn, items: [None] * len(items))
            ways = {
                "run": partial(once.run, lambda conn: None),
                "batcher": lambda **key: batcher.run(Item(**key)),
            }

            def crowd(call, tenants: int, keys: int):
                operation = f"pay-{new_key()}"
                return asyncio.gather(
                    *(call(scope=n % tenants, operation=operation, key=n % keys) for n in range(CALLERS))
                )

            for name, call in ways.items():
                shapes = [(1, CALLERS), (100, CALLERS), (CALLERS, CALLERS), (1, 1)]
                table.add(
                    name, *[(await cost(partial(crowd, call, *shape))).cpu_us / CALLERS for shape in shapes]
                )
    table.show()
