"""Under load, a regular caller queues before FastAPI parses its request. That decides nothing else."""

import asyncio
import contextlib
from collections import Counter
from typing import Annotated

import asyncpg
import httpx
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse

from onceward import AsyncOnceward
from onceward.core.runner import ASYNC
from onceward.web.fastapi import Idempotency
from tests.support.processes import wait_until

PLACES = 8
FRESH, REPLAYED, REFUSED = (200, False), (200, True), (401, False)


async def nothing():
    pass


class Bank:
    """The token is a gateway's, and X-User says for whom it speaks."""

    def __init__(self, pool):
        self.pool, self.once = pool, AsyncOnceward(pool, max_queue=300)
        self.gate = self.once._store.write_gate
        self.authenticated, self.followed_up = [], []
        self.while_authenticating = self.while_paying = nothing
        self.failure = None
        app = FastAPI()

        async def caller(x_user: Annotated[str, Header()]):
            self.authenticated.append(x_user)
            await self.while_authenticating()
            if x_user == "nobody":
                raise HTTPException(401)
            return x_user

        @app.post("/")
        @Idempotency(app, self.once, scope=caller, effects="database", wait=60)
        async def pay(user: Annotated[str, Depends(caller)], tasks: BackgroundTasks):
            await pool.execute("INSERT INTO payments VALUES ($1)", user)
            await self.while_paying()
            tasks.add_task(self.followed_up.append, user)
            return self.failure() if self.failure else {"user": user}

        self._client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://bank")

    async def post(self, user, key, token="t"):
        headers = {"X-User": user, "Idempotency-Key": key, "Authorization": token}
        answer = await self._client.post("/", headers=headers)
        assert answer.status_code != 200 or answer.json() == {"user": user}
        return answer.status_code, "idempotent-replayed" in answer.headers

    async def payments(self):
        return Counter(row[0] for row in await self.pool.fetch("SELECT * FROM payments"))

    async def queued(self, *requests, meanwhile=nothing):
        """Starts them while every place is taken and another waits. Gives their tasks, and who was seen."""
        others = [f"other-{number}" for number in range(PLACES + 1)]
        entries = [asyncio.ensure_future(self.gate.enter(ASYNC, each)) for each in others]
        await until(lambda: self.gate.waiting.size == 1)
        self.authenticated.clear()
        tasks = [asyncio.ensure_future(each) for each in requests]
        await until(lambda: self.gate.waiting.size == 1 + len(tasks))
        checked = list(self.authenticated)
        await meanwhile()
        for entry, other in zip(entries, others, strict=True):
            await entry
            self.gate.leave(other)
        return tasks, checked

    async def answers(self, *requests):
        tasks, checked = await self.queued(*requests)
        return await asyncio.gather(*tasks), checked


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


@pytest.fixture
async def bank(postgres_url):
    async with asyncpg.create_pool(postgres_url, min_size=0, max_size=PLACES) as pool:
        await pool.execute("CREATE TABLE payments (payer text)")
        bank = Bank(pool)
        await bank.once.migrate()
        assert [await bank.post("ann", key) for key in ("first", "second")] == [FRESH] * 2
        await pool.execute("TRUNCATE payments")
        bank.followed_up.clear()
        yield bank
        await until(lambda: bank.gate._free == PLACES)


async def test_only_known_credentials_queue_before_they_are_checked(bank):
    answers, checked = await bank.answers(
        bank.post("ann", "new"), bank.post("ann", "first"), bank.post("bob", "new", "unknown")
    )
    assert (answers, checked) == ([FRESH, REPLAYED, FRESH], ["bob"])
    assert await bank.payments() == {"ann": 1, "bob": 1}


async def test_a_wrong_guess_gets_nothing_of_the_other_callers_and_is_not_made_again(bank):
    assert await bank.answers(bank.post("bob", "first")) == ([FRESH], [])
    assert await bank.answers(bank.post("ann", "later")) == ([FRESH], ["ann"])
    assert await bank.payments() == {"ann": 1, "bob": 1}


async def test_revoked_credentials_are_refused_and_forgotten(bank):
    assert await bank.answers(bank.post("nobody", "first")) == ([REFUSED], [])
    assert await bank.answers(bank.post("ann", "later")) == ([FRESH], ["ann"])


async def test_a_slow_authentication_holds_no_place_and_is_not_queued_twice_again(bank):
    verdict = asyncio.Event()
    bank.while_authenticating = verdict.wait
    tasks, _ = await bank.queued(*(bank.post("ann", f"k{number}") for number in range(2 * PLACES)))
    try:
        await until(lambda: len(bank.authenticated) == len(tasks) and bank.gate._free == PLACES)
    finally:
        verdict.set()
    assert await asyncio.gather(*tasks) == [FRESH] * len(tasks)
    assert await bank.answers(bank.post("ann", "later")) == ([FRESH], ["ann"])


async def test_copies_wait_for_the_first_and_not_for_a_place(bank):
    paid, copies = asyncio.Event(), []
    bank.while_paying = paid.wait

    async def send_copies():
        copies.extend(asyncio.ensure_future(bank.post("ann", "same")) for _ in range(2 * PLACES))
        await until(lambda: len(bank.authenticated) == len(copies))
        assert bank.gate.waiting.size == 2
        assert await bank.post("ann", "") == (400, False)

    try:
        (first,), _ = await bank.queued(bank.post("ann", "same"), meanwhile=send_copies)
        await until(lambda: len(bank.authenticated) == len(copies) + 2 and bank.gate._free == PLACES - 1)
    finally:
        paid.set()
    assert Counter(await asyncio.gather(first, *copies)) == {FRESH: 1, REPLAYED: len(copies)}
    assert await bank.payments() == {"ann": 1}


async def test_a_request_that_a_copy_overtakes_gives_its_place_up_to_wait(bank):
    flights, identity = bank.once._store.flights, ("ann", "http", "same")

    async def overtake():
        flights.lead(identity)

    bank.while_authenticating = overtake
    (waiting,), _ = await bank.queued(bank.post("ann", "same"))
    await until(lambda: bank.authenticated and bank.gate._free == PLACES)
    assert not waiting.done()
    flights.land(identity, None)
    assert await waiting == FRESH


async def test_no_background_task_follows_a_rollback_however_long_the_queue(bank):
    async def sorry():
        yield b"Sorry"

    bank.failure = lambda: StreamingResponse(sorry(), 503)
    answers, _ = await bank.answers(*(bank.post("ann", f"k{number}") for number in range(4 * PLACES)))
    assert set(answers) == {(503, False)}
    assert (await bank.payments(), bank.followed_up) == ({}, [])


async def test_a_long_queue_runs_each_handler_and_background_task_once(bank):
    answers, _ = await bank.answers(*(bank.post("ann", f"k{number}") for number in range(200)))
    assert answers == [FRESH] * 200
    assert await bank.payments() == Counter(bank.followed_up) == {"ann": 200}


async def test_a_full_queue_refuses_and_counts(bank):
    bank.gate.waiting._capacity = 2
    with contextlib.ExitStack() as stack:
        for other in map(str, range(PLACES)):
            await bank.gate.enter(ASYNC, other)
            stack.callback(bank.gate.leave, other)
        waiting = [asyncio.ensure_future(bank.post("ann", key)) for key in "ab"]
        await until(lambda: bank.gate.waiting.size == 2)
        assert await bank.post("ann", "c") == (503, False)
    assert await asyncio.gather(*waiting) == [FRESH, FRESH]
    assert bank.once._store.counts["overloads"] == 1


@pytest.mark.parametrize("turns", range(12))
async def test_a_request_cancelled_at_any_turn_loses_no_place(bank, turns):
    (doomed, *rest), _ = await bank.queued(*(bank.post("ann", f"k{number}") for number in range(2 * PLACES)))
    for _ in range(turns):
        await asyncio.sleep(0)
    doomed.cancel()
    assert await asyncio.gather(*rest) == [FRESH] * len(rest)
    assert await bank.post("ann", "k0") in (FRESH, REPLAYED)
    assert await bank.payments() == {"ann": 2 * PLACES}
