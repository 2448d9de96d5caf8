"""However the scope is named, an endpoint gets from FastAPI what it would get unprotected."""

import functools
import threading
from typing import Annotated

import pytest
from fastapi import Body, Depends, FastAPI, Header, Request, Response, Security
from fastapi.security import HTTPBearer, SecurityScopes
from fastapi.testclient import TestClient

from onceward.web.fastapi import Idempotency
from tests.http.shop import KEY, note
from tests.http.site import assert_replays

BEARER = HTTPBearer()
SENT = {**KEY, "Authorization": "Bearer ann", "X-User": "ann"}


def scopes(calls):
    def plain(x_user: Annotated[str, Header()]):
        calls.append(threading.current_thread().name.split()[0])
        return x_user

    async def awaited(token: Annotated[object, Depends(BEARER)], asked: SecurityScopes):
        calls.append(asked.scopes)
        return token.credentials

    async def inquisitive(request: Request, response: Response, till: int, memo: Annotated[str, Body()]):
        calls.append((till, memo))
        response.headers["x-seen"] = request.method
        return "ann"

    def yielding():
        calls.append("enter")
        yield "ann"
        calls.append("exit")

    @functools.wraps(plain)
    def wrapped(**values):
        return plain(**values)

    return {each.__code__.co_name: each for each in (plain, awaited, inquisitive, yielding, wrapped)}


def spying(calls, handler):
    @functools.wraps(handler)
    def spy(**values):
        calls.append(values["caller"])
        return handler(**values)

    return spy


def build(once, kind, use, overridden):
    app, calls = FastAPI(), []
    scope = scopes(calls)[kind]

    def indirect(caller: Annotated[str, Depends(scope)]):
        return caller.upper()

    def unrelated():
        return "nobody"

    named = {
        "indirectly": Depends(indirect),
        "not at all": Depends(unrelated),
        "uncached": Depends(scope, use_cache=False),
        "with scopes": Security(scope, scopes=["pay"]),
    }.get(use, Depends(scope))

    def handler(caller: Annotated[str, named], again: Annotated[str, named]):
        return [caller, again]

    if once:
        handler = Idempotency(app, once, scope=scope, effects="database")(handler)
    if use == "under a decorator":
        handler = spying(calls, handler)
    # Unprotected, this stands where the claim does.
    first = [Depends(scope)] * ((use == "on the route too") + (once is None))
    for method in ("POST", "GET"):
        app.add_api_route("/{till}", handler, methods=[method], dependencies=first)
    if overridden == "scope":
        app.dependency_overrides[scope] = lambda: "tester"
    elif overridden == "another":
        app.dependency_overrides[unrelated] = indirect
    return app, calls


USES = [
    *("directly", "indirectly", "not at all", "uncached"),
    *("with scopes", "on the route too", "under a decorator"),
]


@pytest.mark.parametrize("overridden", ["nothing", "scope", "another"])
@pytest.mark.parametrize("use", USES)
def test_the_handler_and_the_scope_see_what_they_would_unprotected(shop, use, overridden):
    for kind in scopes([]):
        seen = []
        for once in (None, shop.once):
            app, calls = build(once, kind, use, overridden)
            with TestClient(app) as client:
                for method in ("GET", "POST"):
                    answer = client.request(
                        method, "/7", json="rent", headers={**SENT, "Idempotency-Key": kind}
                    )
                    seen.append((answer.status_code, answer.json(), answer.headers.get("x-seen"), calls[:]))
                if once:
                    retry = client.post("/7", json="rent", headers={**SENT, "Idempotency-Key": kind})
                    assert_replays(retry, answer)
        assert seen[:2] == seen[2:], kind
        assert seen[-1][0] == 200
        caller = "tester" if overridden == "scope" else "ann"
        assert shop.once.look_up(scope=caller, operation="http", key=kind).state == "completed"


@pytest.mark.parametrize("kind", ["plain", "awaited", "inquisitive"])
def test_the_claim_adds_no_dependency_and_changes_no_document(shop, kind):
    (app, _), (unstarted, _) = (build(shop.once, kind, "directly", "nothing") for _ in range(2))
    with TestClient(app):
        assert len(app.routes[-2].dependant.dependencies) == 1
        assert app.openapi() == unstarted.openapi()


def test_what_a_plain_dependency_leaves_on_the_exit_stack_commits_with_the_key(shop):
    app, committed_before_exit = FastAPI(), []

    def flush():
        with shop.engine.begin() as connection:
            connection.execute(note("on exit"))
        committed_before_exit.extend(shop.notes)

    async def unit_of_work(request: Request):
        request.scope["fastapi_inner_astack"].callback(flush)

    @app.post("/")
    @Idempotency(app, shop.once, scope=lambda: "ann", effects="database")
    def handler(_: Annotated[None, Depends(unit_of_work)]):
        pass

    with TestClient(app) as client:
        assert client.post("/", headers=KEY).status_code == 200
    assert (committed_before_exit, shop.notes) == ([], ["on exit"])
