"""Bills each order from RabbitMQ once, in batches. A message is {"order": "A", "amount": 100}, with an id.

AMQP_URL=amqp://guest:guest@localhost/ DATABASE_URL=postgresql:///shop python examples/faststream_consumer.py
"""

import asyncio
import os
from datetime import timedelta

from faststream import FastStream
from faststream.rabbit import RabbitBroker, RabbitQueue

from onceward import AsyncOnceward
from onceward.hops.faststream import subscribe

DEAD = RabbitQueue("orders.dead", durable=True)
ORDERS = RabbitQueue(
    "orders", durable=True, arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": DEAD.name}
)

once = AsyncOnceward(os.environ["DATABASE_URL"])
broker = RabbitBroker(os.environ["AMQP_URL"])
app = FastStream(broker)


@once.consumer("billing", retention=timedelta(days=14), batch=True)
async def bill(conn, messages):
    rows = [(message.payload["order"], message.payload["amount"]) for message in messages]
    await conn.executemany("INSERT INTO bills VALUES ($1, $2)", rows)


subscribe(broker, ORDERS, bill.handle)


@app.on_startup
async def prepare():
    await once.migrate()
    await once.atomic(lambda conn: conn.execute("CREATE TABLE IF NOT EXISTS bills (id text, amount bigint)"))
    await broker.connect()
    await broker.declare_queue(DEAD)  # before the first message can be rejected


app.after_shutdown(once.close)

if __name__ == "__main__":
    asyncio.run(app.run())
