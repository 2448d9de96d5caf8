"""effects="external", through the ASGI middleware."""

import asyncio

import httpx
import psutil
import pytest

from onceward import Answer, InvalidRequest
from tests.steps.route_app import application
from tests.support.processes import uvicorn, wait_until

on_sqlite = pytest.mark.parametrize("driver", ["sqlite3", "aiosqlite"])
PARKED = "urn:onceward:outcome-unknown"


async def post(target, key="k", path="/pay", **order):
    if isinstance(target, str):
        client = httpx.AsyncClient(base_url=target, trust_env=False, timeout=60, verify=False)
    else:
        transport = httpx.ASGITransport(target, raise_app_exceptions=False)
        client = httpx.AsyncClient(transport=transport, base_url="http://test")
    async with client:
        return await client.post(path, json=order, headers={"Idempotency-Key": key} if key else {})


async def test_one_run_then_replays_and_an_error_parks(once):
    app = application(once.once, wait=60)
    answers = await asyncio.gather(*(post(app) for _ in range(8)))
    assert {(each.status_code, each.content) for each in answers} == {(201, answers[0].content)}
    assert ((await post(app, other=1)).status_code, await once.effects()) == (422, ["paid"])

    assert (await post(app, "e", then="raise")).status_code == 500
    assert (await post(app, "e", then="raise")).json()["type"] == PARKED
    assert await once.effects() == ["paid"] * 2  # the handler's own commit stands
    (found,) = await once.unfinished(parked=True)
    assert (found.kind, found.key, found.last_error) == ("route", "e", "ZeroDivisionError")
    await once.resolve(found, "done", Answer(201, [], b"found"))
    assert (await post(app, "e", then="raise")).content == b"found"


@on_sqlite
async def test_what_each_ending_does_to_the_key(once):
    app = application(once.once)
    endings = {
        "completed": [
            *({"status": status} for status in (200, 303, 307, 400, 401, 402, 403, 412, 422)),
            {"then": "stale"},
        ],
        "parked": [
            *({"status": status} for status in (408, 429, 500, 502, 503)),
            {"status": 409, "headers": {"Retry-After": "1"}},
            {"then": "in-flight"},
            {"then": "stream"},
        ],
        None: [{"path": "/nowhere"}, {"path": "/pay/"}],
    }
    for state, orders in endings.items():
        for number, order in enumerate(orders):
            await post(app, f"{state}{number}", **order)
            info = await once.look_up(scope="alice", operation="http", key=f"{state}{number}")
            assert (info and info.state) == state, order
    assert (await post(app, "other", then="in-flight")).json()["type"] == PARKED


@on_sqlite
@pytest.mark.parametrize("order", [{"status": 429}, {"status": 401}, {"then": "stale"}])
async def test_a_refusal_after_an_effect_frees_the_key_only_where_the_route_says_so(once, order):
    for _ in range(2):
        await post(application(once.once), **order)
    assert await once.effects() == ["paid"]
    for _ in range(2):
        await post(application(once.once, unattempted_statuses=(401, 412, 429)), "other", **order)
    assert await once.effects() == ["paid"] * 3


@on_sqlite
async def test_not_done_frees_the_key(once):
    app = application(once.once)
    await post(app, status=502)
    (found,) = await once.unfinished()
    for arguments in (["resume"], ["done", {"id": 1}]):
        with pytest.raises(InvalidRequest):
            await once.resolve(found, *arguments)
    await once.resolve(found, "not-done")
    assert (await post(app, status=502)).status_code == 502


@on_sqlite
async def test_requests_without_a_key_all_run_where_that_is_allowed(once):
    app = application(once.once, required=False)
    assert [(await post(app, None, status=status)).status_code for status in (201, 201, 500)] == [
        201,
        201,
        500,
    ]
    assert (await once.effects(), await once.records()) == (["paid"] * 3, [])


@pytest.fixture
def server(database, spawn):
    return spawn(uvicorn("tests.steps.route_app:served", "--factory", env={"DATABASE_URL": database.url}))


async def parked(once):
    while not (found := await once.unfinished(parked=True)):
        await asyncio.sleep(0.05)
    return found[0]


@pytest.mark.parametrize("driver", ["aiosqlite", "asyncpg"])
async def test_a_crash_parks_the_key(once, server):
    with pytest.raises(httpx.TransportError):
        await post(server.url, then="SIGKILL")
    assert (await parked(once)).reason == "unrepeatable"  # before anyone has retried
    retry = await post(application(once.once), then="SIGKILL")
    assert (retry.status_code, retry.json()["type"], await once.effects()) == (503, PARKED, ["paid"])


@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_a_frozen_handler_records_its_answer_unless_the_key_was_resolved(once, server):
    here = application(once.once)
    for key, verdict, status in [
        ("a", None, 201),
        ("b", ["close", Answer(202)], 202),
        ("c", ["not-done"], 503),
    ]:
        first = asyncio.create_task(post(server.url, key, then="SIGSTOP"))
        await asyncio.to_thread(wait_until, lambda: server.family()[0].status() == psutil.STATUS_STOPPED)
        found = await parked(once)
        assert (await post(here, key, then="SIGSTOP")).json()["type"] == PARKED
        if verdict:
            await once.resolve(found, *verdict)
        server.thaw()
        assert (await first).status_code == status
    assert (await once.effects(), await once.records()) == (["paid"] * 3, ["a", "b"])
