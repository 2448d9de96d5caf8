"""What is particular to FastAPI: dependencies, their order, routers and background tasks."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from fastapi import APIRouter, BackgroundTasks, Depends, FastAPI, Form, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient
from pydantic import AfterValidator
from sqlalchemy import text
from sqlalchemy.orm import Session

from onceward import OncewardError, PreconditionFailed, SetupError
from onceward.sqlalchemy import use_connection
from onceward.web.fastapi import Idempotency, order
from tests.http.shop import KEY, note, open_shop
from tests.http.site import assert_fresh, assert_problem, assert_replays
from tests.support.processes import wait_until


class Api:
    def __init__(self, shop, scope=lambda: "ann", effects="database"):
        def get_session():
            with Session(shop.engine) as session:
                yield session
                session.commit()

        self.get_session, self.Session = get_session, Annotated[Session, Depends(get_session)]
        self.app = FastAPI()
        self.idempotent = Idempotency(self.app, shop.once, scope=scope, effects=effects)
        self.client = TestClient(self.app, raise_server_exceptions=False)

    def route(self, path="/", **options):
        return lambda handler: self.app.post(path, status_code=201, **options)(self.idempotent(handler))

    def writes(self, path="/", **options):
        @self.route(path, **options)
        def handler(session: self.Session):
            session.execute(note("handler"))

    def post(self, path="/", headers=(), **request):
        return self.client.post(path, headers={**KEY, **dict(headers)}, **request)


@pytest.fixture
def api(shop):
    return Api(shop)


def test_a_handler_may_name_a_type_that_only_type_checkers_import(api):
    def handler(session: api.Session, amount: Decimal = Depends(lambda: 5)):  # noqa: B008, F821
        session.execute(note("handler"))
        return amount

    try:
        FastAPI().post("/")(handler)
    except NameError:  # the oldest FastAPI refuses such a handler itself
        assert api.idempotent(handler)
        return
    api.route()(handler)
    first = api.post()
    assert first.json() == 5
    assert_replays(api.post(), first)


class Switch:
    """A dependency that refuses once it is told to."""

    status = None

    def __call__(self):
        if self.status == 500:
            raise RuntimeError("Scripted failure")
        if self.status:
            raise HTTPException(self.status)


def as_kind(function, kind):
    async def coroutine():
        return function()

    def generator():
        yield function()

    async def async_generator():
        yield function()

    return {"def": function, "async": coroutine, "yield": generator, "async yield": async_generator}[kind]


@pytest.mark.parametrize(
    ("dependency", "handler"),
    list(itertools.product(["def", "async", "yield", "async yield"], ["def", "async"])),
)
def test_every_mix_of_sync_and_async_shares_the_transaction(shop, api, dependency, handler):
    failing = Switch()

    def write():
        with shop.engine.begin() as connection:
            connection.execute(note("x"))

    def write_then_fail():
        write()
        failing()

    depends = Depends(as_kind(write, dependency))

    def sync_handler(_=depends):
        write_then_fail()

    async def async_handler(_=depends):
        write_then_fail()

    api.route()(sync_handler if handler == "def" else async_handler)
    failing.status = 500
    for _ in range(2):  # the second begins its transaction later, having seen that `scope` needs none
        assert (api.post().status_code, shop.notes) == (500, [])
    failing.status = None
    first = api.post()
    assert_fresh(first)
    assert_replays(api.post(), first)
    assert shop.notes == ["x", "x"]


def test_dependencies_exit_then_it_commits_then_answers_then_runs_background_tasks(shop, api):
    events = []

    def outer():
        yield
        events.append(("request scope exits", shop.notes))

    def inner(_=Depends(outer)):  # noqa: B008
        yield
        events.append(("function scope exits", shop.notes))

    def task():
        events.append(("task", shop.notes))
        with shop.engine.begin() as connection:
            connection.execute(note("task"))
        raise RuntimeError("Scripted failure")

    @api.route(dependencies=[Depends(inner, scope="function")])
    def handler(session: api.Session, tasks: BackgroundTasks):
        session.execute(note("handler"))
        tasks.add_task(task)

    async def watched(scope, receive, send):
        async def watch(message):
            if message["type"] == "http.response.start":
                events.append(("answer", shop.notes))
            await send(message)

        await api.app(scope, receive, watch)

    first = TestClient(watched, raise_server_exceptions=False).post("/", headers=KEY)
    assert_fresh(first)
    assert_replays(api.post(), first)
    assert events == [
        ("function scope exits", []),
        ("request scope exits", []),
        ("answer", ["handler"]),
        ("task", ["handler"]),
    ]
    assert shop.notes == ["handler", "task"]


def test_a_rolled_back_answer_runs_no_background_task(shop, api):
    ran = []

    @api.route()
    def handler(session: api.Session, tasks: BackgroundTasks):
        session.execute(note("handler"))
        tasks.add_task(ran.append, "receipt")
        return JSONResponse({}, 503)

    assert (api.post().status_code, shop.notes, ran) == (503, [], [])


def test_a_dependency_can_refuse_as_it_exits(shop, api):
    def late():
        yield
        raise HTTPException(429)

    @api.route()
    def handler(session: api.Session, _: Annotated[None, Depends(late)]):
        session.execute(note("handler"))

    assert (api.post().status_code, shop.notes) == (429, [])


def test_if_fastapi_answered_before_dependencies_exit_nothing_runs(shop, api, monkeypatch, caplog):
    monkeypatch.setattr(order, "exit_dependencies_before_the_answer", lambda scope: None)
    api.writes()
    assert_problem(api.post(), 500, "setup")
    assert shop.notes == []
    assert "before its dependencies exit" in caplog.text
    with pytest.raises(SetupError, match="before its dependencies exit"), api.client:
        pass


@pytest.mark.parametrize("effects", ["database", "external"])
@pytest.mark.parametrize("status", [400, 404, 409, 429, 500])
@pytest.mark.parametrize("place", ["before the scope", "after it"])
def test_a_completed_key_outranks_a_dependencys_refusal(shop, place, status, effects):
    api, paid = Api(shop, effects=effects), Switch()
    if place == "before the scope":
        api.writes(dependencies=[Depends(paid)])
    else:
        api.route()(lambda _=Depends(paid): "paid")  # noqa: B008
    first = api.post()
    paid.status = status
    assert_replays(api.post(), first)
    assert_problem(api.post(params={"other": 1}), 422, "key-reused")
    assert_fresh(api.post(headers={"Idempotency-Key": "new"}), status)


@pytest.mark.parametrize("status", [400, 422, 500, 503])
def test_an_external_effect_whose_handler_was_not_reached_frees_its_key(shop, status):
    api, check = Api(shop, effects="external"), Switch()
    api.route()(lambda _=Depends(check): "paid")  # noqa: B008
    check.status = status
    assert_fresh(api.post(), status)
    check.status = None
    assert_fresh(api.post())


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("earlier", [None, 409, 500])
def test_a_denial_outranks_a_completed_key_even_behind_another_refusal(shop, api, status, earlier):
    paid, permission, router = Switch(), Switch(), APIRouter()
    router.post("/")(api.idempotent(lambda: "paid"))
    api.app.include_router(router, prefix="/guarded", dependencies=[Depends(paid), Depends(permission)])
    api.app.include_router(router, prefix="/free", dependencies=[Depends(paid)])
    first, free = api.post("/guarded/"), api.post("/free/", {"Idempotency-Key": "other"})
    paid.status, permission.status = earlier, status
    assert_fresh(api.post("/guarded/"), status)
    assert_replays(api.post("/free/", {"Idempotency-Key": "other"}), free)
    permission.status = None
    assert_replays(api.post("/guarded/"), first)


def test_a_retry_without_a_required_credential_gets_no_replay(api):
    def api_key(x_api_key: Annotated[str, Header()]):
        pass

    api.writes(dependencies=[Depends(api_key)])
    assert_fresh(api.post(headers={"X-Api-Key": "secret"}))
    assert_problem(api.post(), 403, "replay-forbidden")


def test_a_completed_key_outranks_validation(shop, api):
    open_for_business = [True]

    def check(amount):
        assert open_for_business
        return amount

    @api.route()
    def handler(amount: Annotated[int, Form(), AfterValidator(check)]):
        return amount

    assert_fresh(api.post(data={"amount": "ten"}), 422)
    first = api.post(data={"amount": "10"})
    assert first.json() == 10
    open_for_business.clear()
    assert_replays(api.post(data={"amount": "10"}), first)


def test_malformed_json_is_fastapis_refusal_unless_the_key_is_completed(api):
    @api.route()
    def handler(order: dict):
        return order

    malformed = {"content": b"{", "headers": {"Content-Type": "application/json"}}
    assert api.post(**malformed).json()["detail"][0]["type"] == "json_invalid"
    assert_fresh(api.post(json={}))
    assert_problem(api.post(**malformed), 422, "key-reused")


def test_what_dependencies_write_rolls_back_on_a_replay(shop, api):
    def meter(session: api.Session):
        session.execute(note("metered"))
        session.commit()

    api.writes(dependencies=[Depends(meter)])
    first = api.post()
    assert_replays(api.post(), first)
    assert shop.notes == ["handler", "metered"]


def test_what_a_failed_login_commits_is_kept(shop):
    def scope():
        with shop.engine.begin() as connection:
            connection.execute(note("failed login"))
        raise HTTPException(401)

    api = Api(shop, scope)
    api.writes()
    assert (api.post().status_code, shop.notes) == (401, ["failed login"])


@pytest.mark.parametrize("swallows", [False, True])
def test_authentication_that_only_sometimes_queries_is_still_inside_the_transaction(shop, swallows):
    cached, failing = [True], Switch()

    def scope():
        try:
            if not cached:
                with shop.engine.begin() as connection:
                    connection.execute(note("login"))
        except Exception:
            if not swallows:
                raise
            return "anonymous"
        return "ann"

    api = Api(shop, scope)
    api.route()(lambda _=Depends(failing): "done")  # noqa: B008
    first = api.post()
    cached.clear()
    assert_replays(api.post(), first)
    assert shop.notes == []
    assert_fresh(api.post(headers={"Idempotency-Key": "new"}))
    assert shop.notes == ["login"]


def test_a_stranger_takes_no_connection_where_authentication_needs_none(shop):
    checked_out = []

    def scope():
        checked_out.append(shop.engine.pool.checkedout())
        return "ann"

    api = Api(shop, scope)
    api.writes()
    assert_replays(*reversed([api.post(), api.post()]))
    assert checked_out == [1, 0]


def test_a_copy_that_waited_is_still_checked_by_every_dependency(postgres_url):
    with open_shop(postgres_url) as shop, ThreadPoolExecutor() as threads:
        arrived, release = threading.Semaphore(0), threading.Event()

        def scope():
            with shop.engine.connect() as connection:
                return connection.scalar(text("SELECT 'ann'"))

        def permission(request: Request):
            if "revoked" in request.headers:
                raise HTTPException(403)

        api = Api(shop, scope)

        @api.app.post("/")
        @api.idempotent(wait=60)
        def handler(_: Annotated[None, Depends(permission)]):
            arrived.release()
            assert release.wait(60)

        with api.client:
            first = threads.submit(api.post)
            assert arrived.acquire(timeout=60)
            copy = threads.submit(api.post, headers={"revoked": "1"})
            wait_until(lambda: shop.once.counts["waits"])
            release.set()
            assert (first.result().status_code, copy.result().status_code) == (200, 403)


def test_the_scope_can_use_the_path_what_a_router_learned_and_overrides(shop):
    def authenticate(request: Request, x_user: Annotated[str, Header()]):
        request.state.user = x_user

    def scope(tenant: int, request: Request):
        return f"{tenant}/{request.state.user}"

    api = Api(shop, scope)
    api.writes("/{tenant}", dependencies=[Depends(authenticate)])
    for path, user in [("/1", "ann"), ("/1", "bob"), ("/2", "ann")]:
        assert_fresh(api.post(path, {"X-User": user}))
    assert shop.once.look_up(scope="2/ann", operation="http", key="k").state == "completed"
    api.app.dependency_overrides[scope] = lambda: "tester"
    assert_fresh(api.post("/1", {"X-User": "ann"}))


def test_nested_routers_mounted_applications_methods_and_added_routes(shop, api):
    class Orders:
        @api.idempotent
        def create(self, session: Annotated[int, Depends(lambda: 7)]) -> int:
            return session

    inner, outer, mounted = APIRouter(), APIRouter(), FastAPI()
    inner.add_api_route("/orders", Orders().create, methods=["GET", "PUT"], include_in_schema=False)
    outer.include_router(inner, prefix="/inner")
    mounted.include_router(outer, prefix="/outer")
    api.app.mount("/v2", mounted)
    path = "/v2/outer/inner/orders"
    first = api.client.put(path, headers=KEY)
    assert first.json() == 7
    assert_replays(api.client.put(path, headers=KEY), first)
    assert_problem(api.client.put(path), 400, "missing-key")
    assert (api.client.get(path).json(), api.client.post(path).status_code) == (7, 405)


def test_a_second_engine_must_be_allowed_even_before_the_key_is_claimed(shop, tmp_path):
    with open_shop(f"sqlite:///{tmp_path}/audit.db") as audit:

        def scope():
            with audit.engine.begin() as connection:
                connection.execute(note("login"))
            return "ann"

        api = Api(shop, scope)
        api.writes("/refused")
        api.app.post("/allowed")(api.idempotent(other_databases=[audit.engine])(lambda: "done"))
        for key in ("a", "b"):
            assert_problem(api.post("/refused"), 500, "setup")
            assert_fresh(api.post("/allowed", {"Idempotency-Key": key}), 200)
        assert (shop.notes, audit.notes) == ([], ["login", "login"])


def test_a_test_can_roll_back_keys_and_effects(shop, api):
    api.writes()
    for _ in range(2):
        with shop.engine.connect() as connection, connection.begin() as outer:
            connection.execute(note("fixture"))
            with use_connection(shop.once, connection):
                first = api.post()
                assert_fresh(first)
                assert_replays(api.post(), first)
            assert connection.scalar(text("SELECT count(*) FROM notes")) == 2
            outer.rollback()
    assert shop.notes == []


def test_the_replay_hook_may_be_async_and_read_the_request(api):
    async def may_replay(request):
        return (await request.json()) == {} and request.headers.get("role") == request.path_params["role"]

    api.app.post("/{role}")(api.idempotent(authorize_replay=may_replay)(lambda: "done"))
    first = api.post("/clerk", json={})
    assert_problem(api.post("/clerk", json={}), 403, "replay-forbidden")
    assert_replays(api.post("/clerk", {"role": "clerk"}, json={}), first)


def test_errors_are_problem_documents_on_any_route_unless_the_application_renders_them(shop):
    def stale():
        raise PreconditionFailed("Stale.")

    plain, styled = Api(shop), Api(shop)
    styled.app.add_exception_handler(OncewardError, lambda _, error: JSONResponse(error.code, error.status))
    for api in (plain, styled):
        api.app.post("/unprotected")(lambda: stale())
        api.route()(stale)
    assert_problem(plain.post("/unprotected"), 412, "precondition-failed")
    assert_problem(plain.post(), 412, "precondition-failed")
    assert (styled.post().json(), styled.client.post("/").json()) == ("precondition-failed", "missing-key")
