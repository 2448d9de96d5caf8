"""Wrong set-up, late set-up, and the OpenAPI document."""

import contextlib
import functools
from typing import Annotated

import pytest
from asgiref.compatibility import guarantee_single_callable
from fastapi import APIRouter, Depends, FastAPI, Header
from fastapi.openapi.models import OpenAPI
from fastapi.openapi.utils import get_openapi
from fastapi.security import HTTPBearer
from fastapi.testclient import TestClient

from onceward import Onceward, SetupError
from onceward.web.fastapi import Idempotency
from tests.http.shop import KEY, open_shop
from tests.http.site import assert_fresh, assert_problem, assert_replays

SETTINGS = {"scope": lambda: "ann", "effects": "database"}


def mounted(shop, **settings):
    app = FastAPI()
    return app, Idempotency(app, shop.once, **{**SETTINGS, **settings})


def assert_does_not_start(app, cause):
    with pytest.raises(SetupError, match=cause), TestClient(app):
        pass


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"scope": "ann"}, "scope="), ({"effects": None}, "effects="), ({"wiat": 1}, "wiat")],
)
def test_wrong_options_fail_at_once(shop, settings, cause):
    with pytest.raises(SetupError, match=cause):
        mounted(shop, **settings)


def test_middleware_that_detects_the_asgi_version_can_be_added(shop):
    app, idempotent = mounted(shop)
    app.add_middleware(guarantee_single_callable)  # as OpenTelemetry's does
    app.post("/")(idempotent(lambda: 1))
    with TestClient(app) as client:
        assert_fresh(client.post("/", headers=KEY), 200)


def test_what_cannot_be_protected_fails_at_once(shop):
    _, idempotent = mounted(shop)

    def stream():
        yield b""

    for unfit, cause in [(stream, "stream"), (FastAPI, "function"), (idempotent(lambda: 1), "twice")]:
        with pytest.raises(SetupError, match=cause):
            idempotent(unfit)
    with pytest.raises(SetupError, match="retention"):
        idempotent(retention=-1)


@pytest.mark.parametrize("included", [False, True])
def test_the_decorator_above_the_route_stops_the_application(shop, included):
    app, idempotent = mounted(shop)
    router = APIRouter() if included else app

    @idempotent
    @router.post("/")
    def pay():
        raise AssertionError("It ran unprotected")

    if included:
        app.include_router(router)
    assert_does_not_start(app, "pay, whose route was made first")
    with pytest.raises(SetupError):
        TestClient(app).post("/", headers=KEY)  # without a lifespan


def test_the_decorator_on_a_route_that_only_reads_stops_the_application(shop):
    app, idempotent = mounted(shop)
    app.get("/")(idempotent(lambda: 1))
    assert_does_not_start(app, "only reads")


def test_a_missing_table_stops_the_application_but_an_outage_does_not(sqlite_url, tmp_path, caplog):
    with open_shop(sqlite_url, migrated=False) as shop:
        assert_does_not_start(mounted(shop)[0], "migrate")
    app = FastAPI()
    Idempotency(app, Onceward(f"sqlite:///{tmp_path}/absent/shop.db"), **SETTINGS)
    with TestClient(app):
        assert "could not check its tables" in caplog.text


def test_a_handler_out_of_the_protections_reach_does_not_run(shop):
    app, idempotent = mounted(shop)

    @idempotent
    def pay():
        raise AssertionError("It ran unprotected")

    app.post("/hidden")(lambda: pay())
    app.post("/dependency", dependencies=[Depends(pay)])(lambda: 1)
    with TestClient(app) as client:
        app.post("/late")(pay)
        for path in ("/hidden", "/dependency", "/late"):
            assert_problem(client.post(path, headers=KEY), 500, "setup")


def test_decorators_above_it_run_on_a_replay(shop):
    app, idempotent = mounted(shop)
    calls = []

    def counted(handler):
        @functools.wraps(handler)
        def count(**values):
            calls.append(1)
            return handler(**values)

        return count

    app.post("/")(counted(idempotent(lambda: len(calls))))
    client = TestClient(app)
    first = client.post("/", headers=KEY)
    assert_replays(client.post("/", headers=KEY), first)
    assert len(calls) == 2


def test_routers_can_come_before_applications_and_each_gets_its_database_in_its_lifespan(tmp_path):
    idempotent, router = Idempotency(**SETTINGS), APIRouter()
    router.post("/")(idempotent(lambda: "done"))

    def create_app(name):
        @contextlib.asynccontextmanager
        async def lifespan(app):
            with open_shop(f"sqlite:///{tmp_path}/{name}.db") as shop:
                idempotent.init_app(app, shop.once)
                yield

        app = FastAPI(lifespan=lifespan if name else None)
        idempotent.init_app(app)
        app.include_router(router)
        return app

    with TestClient(create_app("one")) as one, TestClient(create_app("two")) as two:
        first = one.post("/", headers=KEY)
        assert_fresh(two.post("/", headers=KEY), 200)
        assert_replays(one.post("/", headers=KEY), first)
    assert_does_not_start(create_app(None), "no database")


@pytest.mark.parametrize("custom", [False, True])
def test_openapi_has_the_header_its_errors_and_the_scopes_security(shop, custom):
    app, idempotent = mounted(shop, scope=lambda token=Depends(HTTPBearer()): "ann")  # noqa: B008
    router = APIRouter()

    @router.post("/orders", responses={409: {"description": "Sold out"}})
    @idempotent
    def create(quantity: int):
        """Order some."""

    @router.put("/notes")
    @idempotent(required=False)
    def replace(idempotency_key: Annotated[str | None, Header()] = None):
        pass

    app.include_router(router, prefix="/v1")
    app.post("/open")(lambda: 1)
    if custom:
        app.openapi = lambda: get_openapi(title="Shop", version="1", routes=app.routes)
    with TestClient(app) as client:
        schema = client.get("/openapi.json").json()
        assert client.get("/openapi.json").json() == schema
    OpenAPI.model_validate(schema)
    orders, notes = schema["paths"]["/v1/orders"]["post"], schema["paths"]["/v1/notes"]["put"]
    required = [[(each["name"], each["required"]) for each in op["parameters"]] for op in (orders, notes)]
    assert required == [[("quantity", True), ("Idempotency-Key", True)], [("idempotency-key", False)]]
    assert (orders["description"], orders["security"]) == ("Order some.", [{"HTTPBearer": []}])
    responses = orders["responses"]
    assert set(responses) == {"200", "400", "409", "413", "422", "503"}
    assert set(responses["422"]["content"]) == {"application/json", "application/problem+json"}
    assert responses["409"]["description"] == "Sold out\n\nRequest in flight (`urn:onceward:in-flight`)"
    assert "Retry-After" in responses["503"]["headers"]
    assert "Idempotent-Replayed" in responses["200"]["headers"]
    assert set(schema["paths"]["/open"]["post"]["responses"]) == {"200"}
