"""The outbox and relays behind PgBouncer in transaction mode."""

import asyncio

import pytest

from tests.cluster.test_pgbouncer import CLEAN, SESSIONS, session_states
from tests.queues.outboxes import Outbox


@pytest.fixture
def database_url(postgres_url, pgbouncer):
    return pgbouncer(postgres_url, default_pool_size=SESSIONS)


@pytest.mark.databases("postgres")
async def test_two_relays_send_in_order_and_leave_no_session_state(database, database_url):
    first, second = [Outbox(await database.process()) for _ in range(2)]
    receiver = first.receiver(lambda event: OSError() if event.data == 3 and event.attempt == 1 else None)
    async with first.running(receiver), second.running(receiver):
        for number in range(0, 20, 2):  # psycopg prepares a statement at its sixth use
            await first.commit(number, number + 1, stream="orders")
        await first.until_empty()
    assert receiver.data == list(range(20))
    await second.resend(receiver.accepted[0].id)
    assert await second.drain(receiver) == 1
    assert await asyncio.to_thread(session_states, database_url) == CLEAN
