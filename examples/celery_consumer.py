"""A Celery task that takes effect once for each task id, however often it is delivered.

export AMQP_URL=amqp://guest:guest@localhost/ DATABASE_URL=postgresql:///shop
celery -A examples.celery_consumer worker
celery -A examples.celery_consumer call bill --args '["A", 100]'
"""

import os
from datetime import timedelta

from celery import Celery, signals
from celery.exceptions import Reject
from kombu import Exchange, Queue

from onceward import InFlight, Message, Onceward, OutcomeUnknown, Unavailable

DEAD = Queue("bills.dead")
BILLS = Queue(
    "bills",
    Exchange("bills"),
    routing_key="bills",
    queue_arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": DEAD.name},
)

app = Celery(broker=os.environ["AMQP_URL"])
app.conf.update(
    task_queues=[BILLS],
    task_default_queue=BILLS.name,
    # Celery's defaults acknowledge a task before it runs, and when its process dies. Either can lose it.
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    broker_transport_options={"confirm_publish": True},
)
once = Onceward(os.environ["DATABASE_URL"])  # it connects on first use, so after the worker has forked


@signals.worker_init.connect
def prepare(**_):
    with Onceward(os.environ["DATABASE_URL"]) as set_up:
        set_up.migrate()
        set_up.atomic(lambda conn: conn.execute("CREATE TABLE IF NOT EXISTS bills (id text, amount bigint)"))
    with app.connection_for_write() as connection:
        DEAD(connection.channel()).declare()


@once.consumer("billing", retention=timedelta(days=14))
def billing(conn, message):
    conn.execute("INSERT INTO bills VALUES (%s, %s)", message.payload)


@app.task(name="bill", bind=True, max_retries=None)
def bill(task, order, amount):
    try:
        billing.handle(Message(task.request.id, [order, amount]))
    except (Unavailable, OutcomeUnknown, InFlight) as error:
        raise task.retry(countdown=1) from error  # under the same task id
    except Exception as error:
        raise Reject(error, requeue=False) from error  # to the dead-letter queue
