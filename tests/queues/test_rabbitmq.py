"""FastStream and Celery on a real RabbitMQ."""

import asyncio
import json
import subprocess
import sys
import threading
from datetime import timedelta

import aio_pika
import kombu
import psycopg
import pytest
from celery import Celery
from faststream.rabbit import RabbitBroker, RabbitQueue

from onceward import AsyncOnceward, SetupError
from onceward.hops.faststream import publisher, subscribe
from tests.library.drivers import reached
from tests.queues.outboxes import eventually
from tests.queues.receivers import depth
from tests.support.postgres import query
from tests.support.processes import Process, wait_until
from tests.support.programs import ROOT

pytestmark = pytest.mark.anyio

DEAD = RabbitQueue("dead", durable=True)
QUEUE = RabbitQueue(
    "orders", durable=True, arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
)
WAITING = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


def publish(url, queue, *messages):
    """Through kombu, which unlike aio-pika can send a message that has no id."""
    with kombu.Connection(url, transport_options={"confirm_publish": True}) as connection:
        producer = connection.Producer()
        for id, payload in messages:
            body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
            named = {} if id is None else {"message_id": id}
            producer.publish(body, routing_key=queue, content_type="application/json", **named)


def left_in(url, queue):
    """Once its consumers have gone, a queue has back whatever they did not acknowledge."""
    wait_until(lambda: depth(url, queue)[1] == 0)
    return depth(url, queue)[0]


@pytest.fixture
async def broker(rabbitmq_url):
    broker = RabbitBroker(rabbitmq_url, logger=None, graceful_timeout=30)
    await broker.connect()
    await broker.declare_queue(DEAD)
    yield broker
    await broker.stop()


@pytest.fixture
async def shop(postgres_url, proxy):
    query(postgres_url, "CREATE TABLE bills (id text)")
    path = proxy(postgres_url)
    async with AsyncOnceward(path.url) as once:
        await once.migrate()
        once.path, once.bills = path, lambda: sorted(id for (id,) in query(postgres_url, "TABLE bills"))
        yield once


def billing(once, batch=False):
    async def one(conn, message):
        await conn.execute("INSERT INTO bills VALUES ($1)", message.payload)
        if message.payload == "poison":
            raise ZeroDivisionError

    async def many(conn, messages):
        return [await one(conn, message) for message in messages]

    return once.consumer("billing", retention=timedelta(days=7), batch=batch)(many if batch else one)


@pytest.mark.parametrize("batch", [False, True])
async def test_duplicates_are_acknowledged_and_bad_messages_dead_lettered(broker, rabbitmq_url, shop, batch):
    subscribe(broker, QUEUE, billing(shop, batch).handle)
    await broker.start()
    await asyncio.to_thread(publish, rabbitmq_url, "orders", ("A", "A"), ("A", "A"), ("B", "B"))
    await eventually(lambda: shop.bills() == ["A", "B"])
    bad = [(None, "no id"), ("A", "changed"), ("P", "poison"), ("J", b"{not JSON")]
    await asyncio.to_thread(publish, rabbitmq_url, "orders", ("B", "B"), *bad, ("C", "C"))
    await eventually(lambda: depth(rabbitmq_url, "dead")[0] == 4 and "C" in shop.bills())
    await broker.stop()
    assert (shop.bills(), left_in(rabbitmq_url, "orders"), left_in(rabbitmq_url, "dead")) == (
        list("ABC"),
        0,
        4,
    )


async def test_a_payload_of_any_shape_reaches_the_handler_as_it_was_sent(broker, rabbitmq_url):
    payloads = [{"payload": 1, "delivered": 2}, {"payload": 1}, [1, 2], [[1]], [], {}, None, "", 2**70, 0.1]
    received = {}

    async def handle(message):
        received[int(message.id)] = message.payload

    subscribe(broker, QUEUE, handle)
    await broker.start()
    await asyncio.to_thread(
        publish, rabbitmq_url, "orders", *((str(n), each) for n, each in enumerate(payloads))
    )
    await eventually(lambda: len(received) + depth(rabbitmq_url, "dead")[0] == len(payloads))
    assert received == dict(enumerate(payloads))


async def test_an_outage_and_a_lost_commit_cost_no_message(broker, rabbitmq_url, shop):
    consumer, outcomes, failures, failed = billing(shop), [], [], threading.Event()

    async def handle(message):
        try:
            outcomes.append(await consumer.handle(message))
        except Exception as error:
            failures.append(type(error).__name__)
            failed.set()
            raise

    subscribe(broker, QUEUE, handle, attempts=1)
    await broker.start()
    shop.path.stop()
    await asyncio.to_thread(publish, rabbitmq_url, "orders", ("A", "A"))
    await reached(failed)
    shop.path.start()
    await eventually(lambda: outcomes)
    shop.path.cut_after(b"COMMIT\0")
    await asyncio.to_thread(publish, rabbitmq_url, "orders", ("B", "B"))
    await eventually(lambda: len(outcomes) == 2)
    await broker.stop()
    assert set(failures) == {"Unavailable", "OutcomeUnknown"}
    assert (shop.bills(), left_in(rabbitmq_url, "orders"), left_in(rabbitmq_url, "dead")) == (
        ["A", "B"],
        0,
        0,
    )


async def test_a_consumer_that_stops_in_an_outage_gives_its_messages_back(broker, rabbitmq_url, shop, caplog):
    subscribe(broker, QUEUE, billing(shop).handle)
    await broker.start()
    shop.path.stop()
    await asyncio.to_thread(publish, rabbitmq_url, "orders", ("A", "A"))
    await eventually(lambda: "Holding a message" in caplog.text)
    await broker.stop()
    assert (left_in(rabbitmq_url, "orders"), left_in(rabbitmq_url, "dead")) == (1, 0)


async def test_an_event_is_sent_only_when_a_queue_has_taken_it(broker, rabbitmq_url, shop):
    id = await shop.atomic(lambda conn: shop.outbox.emit("orders", {"order": 1}))
    relay = shop.outbox.relay(publisher(broker), give_up_after=0)
    assert await relay.drain() == 0
    assert "No queue took" in (await shop.outbox.look_up(id)).last_error
    queue = await broker.declare_queue(QUEUE)
    await shop.outbox.resend(id)
    assert await relay.drain() == 1
    message = await queue.get(no_ack=True)
    assert (message.message_id, message.type, message.body) == (id, "orders", b'{"order":1}')
    assert message.delivery_mode == aio_pika.DeliveryMode.PERSISTENT


def test_a_subscription_that_could_lose_messages_is_refused():
    async def handle(message):
        pass

    with pytest.raises(SetupError, match="would drop"):
        subscribe(RabbitBroker(), RabbitQueue("orders"), handle)
    with pytest.raises(SetupError, match="async function"):
        subscribe(RabbitBroker(), QUEUE, print)


def survives_a_kill_before_the_commit(worker, postgres_url, rabbitmq_url, queue, send):
    def bills():
        return sorted(query(postgres_url, "TABLE bills"))

    with psycopg.connect(postgres_url) as holder:
        holder.execute("LOCK bills")
        send("A", 100)
        wait_until(lambda: query(postgres_url, WAITING), timeout_seconds=90)
        worker.kill()
    assert (bills(), left_in(rabbitmq_url, queue)) == ([], 1)
    worker.start()
    wait_until(bills, timeout_seconds=90)
    for id, amount in [("A", 100), ("A", 999), ("B", 5)]:
        send(id, amount)
    wait_until(lambda: len(bills()) > 1 and depth(rabbitmq_url, f"{queue}.dead")[0], timeout_seconds=90)
    worker.terminate()
    assert bills() == [("A", 100), ("B", 5)]
    assert (left_in(rabbitmq_url, queue), left_in(rabbitmq_url, f"{queue}.dead")) == (0, 1)


def start_example(spawn, arguments, banner, postgres_url, rabbitmq_url):
    env = {"DATABASE_URL": postgres_url, "AMQP_URL": rabbitmq_url, "C_FORCE_ROOT": "1"}
    worker = spawn(Process([sys.executable, *arguments], env=env, ready=lambda: True))
    wait_until(lambda: banner in worker.output or not worker.running, timeout_seconds=120)
    return worker


def test_the_faststream_example(spawn, postgres_url, rabbitmq_url):
    def send(id, amount):
        publish(rabbitmq_url, "orders", (id, {"order": id, "amount": amount}))

    worker = start_example(
        spawn, ["examples/faststream_consumer.py"], "app started", postgres_url, rabbitmq_url
    )
    survives_a_kill_before_the_commit(worker, postgres_url, rabbitmq_url, "orders", send)


def test_the_celery_example(spawn, postgres_url, rabbitmq_url):
    command = "-m celery -A examples.celery_consumer worker -c 1 -l info --without-mingle --without-gossip"
    worker = start_example(spawn, command.split(), " ready.", postgres_url, rabbitmq_url)
    with Celery(broker=rabbitmq_url, set_as_current=False) as client:

        def send(id, amount):
            client.send_task(
                "bill",
                [id, amount],
                task_id=id,
                queue=kombu.Queue("bills", routing_key="bills", no_declare=True),
            )

        survives_a_kill_before_the_commit(worker, postgres_url, rabbitmq_url, "bills", send)


def test_the_outbox_example():
    run = subprocess.run([sys.executable, "examples/outbox.py"], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout.splitlines() == ["Shipped, and the answer is lost.", "A duplicate.", "Shipments: 1"], (
        run
    )
