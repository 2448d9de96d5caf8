"""effects="steps": the client's retry resumes the route's operations, and gets the answer."""

import asyncio

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from onceward import Onceward, OutcomeUnknown, SetupError
from onceward.web.asgi import IdempotencyMiddleware
from tests.steps.payouts import WRITES, define, expire_leases, payout
from tests.steps.test_routes import PARKED, on_sqlite, post
from tests.steps.worker import Bank
from tests.support.processes import gunicorn, uvicorn, wait_until


def application(once, handler, **options):
    async def pay(request):
        return JSONResponse(*await handler())

    app = Starlette(routes=[Route("/pay", pay, methods=["POST"])])
    return IdempotencyMiddleware(app, once=once.once, scope=lambda asgi: "alice", effects="steps", **options)


def paying(once, provider):
    operation = define(once, payout(provider.charge)).operation

    async def pay():
        return (await once.call(operation)).value, 201

    return pay


async def test_a_retry_resumes_and_copies_get_one_answer(once, database, provider):
    other = await database.process(wait=60)
    app, elsewhere = (application(each, paying(each, provider), wait=60) for each in (once, other))
    provider.faults = [TimeoutError]
    assert (await post(app)).json()["type"] == PARKED
    assert (await post(app, other=1)).status_code == 422

    assert (await post(elsewhere, '"k"')).json() == "ch_0"
    assert (await post(app)).headers["idempotent-replayed"] == "true"
    assert (len(provider.requests), len(provider.charges), await once.effects()) == (2, 1, WRITES)

    copies = await asyncio.gather(*(post(each, "x" * 255) for each in (app, elsewhere) * 3))
    assert {each.json() for each in copies if each.status_code != 409} == {"ch_1"}
    assert (len(provider.charges), await once.unfinished()) == (2, [])


@on_sqlite
async def test_a_completer_finishes_for_a_client_that_left(once, provider):
    app = application(once, paying(once, provider))
    provider.faults = [TimeoutError]
    await post(app)
    await expire_leases(once)
    assert (await once.complete(), await once.unfinished()) == (1, [])
    assert await once.sql("SELECT 1 FROM onceward_records WHERE expires_at_ms IS NULL") == []
    assert ((await post(app)).json(), len(provider.charges)) == ("ch_0", 1)


@on_sqlite
async def test_no_answer_is_final_while_the_operation_is_unfinished(once, provider):
    pay, refusals = paying(once, provider), []

    async def handler():
        if refusals:
            return "insufficient funds", refusals.pop()
        try:
            return await pay()
        except OutcomeUnknown:
            return "working on it", 202

    app = application(once, handler)
    refusals.append(400)
    assert ((await post(app)).status_code, await once.records()) == (400, [])
    provider.faults = [TimeoutError]
    assert (await post(app)).status_code == 202
    refusals.append(402)  # as if it had seen the operation's own reservation
    assert (await post(app)).json()["type"] == PARKED
    assert ((await post(app)).status_code, len(provider.charges)) == (201, 1)


@on_sqlite
async def test_routes_with_their_own_names_do_not_share_operations(once, provider):
    pay = paying(once, provider)
    assert [(await post(application(once, pay, operation=name))).json() for name in "ab"] == ["ch_0", "ch_1"]


@on_sqlite
async def test_mistakes_are_named(once, provider):
    pay = paying(once, provider)

    async def twice():
        await pay()
        return await pay()

    assert "already called" in (await post(application(once, twice))).json()["detail"]
    with pytest.raises(SetupError, match="scope= and key="):
        await pay()
    with pytest.raises(SetupError, match="required=False"):
        application(once, pay, required=False)


@pytest.mark.parametrize("driver", ["psycopg-url"])
@pytest.mark.parametrize("framework", ["asgi", "fastapi", "flask", "django"])
def test_in_each_framework_a_retry_outlives_a_crash(framework, database_url, tmp_path, spawn):
    with Onceward(database_url) as once:
        once.migrate()
    bank = Bank(tmp_path / "bank.db", keyed=True)
    app, env = (
        f"tests.steps.checkout_apps:{framework}",
        {"DATABASE_URL": database_url, "BANK": str(bank.path)},
    )

    def serve():
        is_asgi = framework in ("asgi", "fastapi")
        return spawn(uvicorn(app, "--factory", env=env) if is_asgi else gunicorn(f"{app}()", env=env))

    def send(server, then="answer"):
        headers = {"Idempotency-Key": "k", "Then": then}
        return httpx.post(server.url, json={}, headers=headers, trust_env=False, timeout=60)

    doomed, server = serve(), serve()
    assert send(server, "lose").json()["type"] == PARKED
    with pytest.raises(httpx.TransportError):
        send(doomed, "die")
    wait_until(lambda: send(server).status_code != 409)
    replay = send(server)
    assert (replay.json(), replay.headers["idempotent-replayed"]) == ({"charge": 1}, "true")
    assert bank.payouts() == ["http:k"]
