"""The three processes of a shop: `python -m tests.end_to_end.shop api|relay|worker PORT`.

Nothing here but Onceward stands in the way of a repeat: no table has a unique column of the order's.
"""

import asyncio
import os
import sys
from datetime import timedelta
from typing import Annotated

import httpx
from faststream.rabbit import RabbitBroker, RabbitQueue

from onceward import AsyncOnceward, Onceward
from onceward.hops.faststream import publisher, subscribe

TABLES = """
CREATE TABLE orders (id bigserial PRIMARY KEY, customer text, reference text, amount integer);
CREATE TABLE reservations (order_id bigint);
CREATE TABLE payments (order_id bigint, charge_id text);
CREATE TABLE receipts (order_id bigint);
"""
DEAD = RabbitQueue("dead", durable=True)
ORDERS = RabbitQueue(
    "orders", durable=True, arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": DEAD.name}
)


def api(port):
    import uvicorn
    from fastapi import Body, Depends, FastAPI, Header
    from sqlalchemy import create_engine, text
    from sqlalchemy.orm import Session

    from onceward.web.fastapi import Idempotency

    engine = create_engine(os.environ["DATABASE_URL"].replace("postgresql:", "postgresql+psycopg:"))
    once, app = Onceward(engine), FastAPI()

    def customer(x_customer: Annotated[str, Header()]):
        return x_customer

    def open_session():
        with Session(engine) as session:
            yield session

    idempotent = Idempotency(app, once, scope=customer, effects="database")

    @app.post("/orders", status_code=201)
    @idempotent
    def place(
        order: Annotated[dict, Body()],
        who: Annotated[str, Depends(customer)],
        session: Annotated[Session, Depends(open_session)],
    ):
        order = {**order, "customer": who}
        insert = "INSERT INTO orders VALUES (DEFAULT, :customer, :reference, :amount) RETURNING id"
        order["id"] = session.scalar(text(insert), order)
        once.outbox.emit("order.placed", order, stream=who)
        session.commit()
        return order

    uvicorn.run(app, port=port, log_level="warning")


async def connect():
    broker = RabbitBroker(os.environ["AMQP_URL"], logger=None, reconnect_interval=0.2)
    await broker.connect()
    for queue in (DEAD, ORDERS):
        await broker.declare_queue(queue)
    return broker, AsyncOnceward(os.environ["DATABASE_URL"])


async def relay():
    broker, once = await connect()
    print("ready")
    await once.outbox.relay(publisher(broker, routing_key=ORDERS.name), lease=2, timeout=3).run()


async def worker():
    broker, once = await connect()
    provider = httpx.AsyncClient(base_url=os.environ["PROVIDER_URL"], trust_env=False, verify=False)

    async def charge(order, key):
        answer = await provider.post("/charges", json=order, headers={"Idempotency-Key": key})
        return answer.raise_for_status().json()["id"]

    @once.steps("payment", lease=3, max_runs=1000)
    async def pay(op, order):
        id = order["id"]
        await op.atomic("reserve", lambda conn: conn.execute("INSERT INTO reservations VALUES ($1)", id))
        charge_id = await op.call("charge", lambda key: charge(order, key))
        await op.atomic(
            "settle", lambda conn: conn.execute("INSERT INTO payments VALUES ($1, $2)", id, charge_id)
        )

    @once.consumer("receipts", retention=timedelta(days=7), batch=True)
    async def receipts(conn, messages):
        await conn.executemany(
            "INSERT INTO receipts VALUES ($1)", [[each.payload["id"]] for each in messages]
        )

    async def handle(message):
        await pay(scope=message.payload["customer"], key=message.id, payload=message.payload)
        await receipts.handle(message)

    subscribe(broker, ORDERS, handle, prefetch=16)
    await broker.start()
    print("ready")
    async with once.completer():
        await asyncio.Event().wait()


if __name__ == "__main__":
    role = sys.argv[1]
    api(int(sys.argv[2])) if role == "api" else asyncio.run({"relay": relay, "worker": worker}[role]())
