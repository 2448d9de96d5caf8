"""What is particular to Flask: views, hooks around them, and the session that they share."""

import io

import pytest
from flask import Blueprint, Flask, Response, abort, g, request, send_file
from flask.views import MethodView, View
from sqlalchemy import text
from sqlalchemy.orm import scoped_session, sessionmaker
from werkzeug.middleware.proxy_fix import ProxyFix

from onceward import PreconditionFailed, SetupError
from onceward.web.flask import Idempotency
from tests.http.shop import KEY, note, open_shop

SETTINGS = {"scope": lambda: "ann", "effects": "database"}


class Site:
    def __init__(self, shop):
        self.app, self.session = Flask(__name__), scoped_session(sessionmaker(shop.engine))
        self.idempotent = Idempotency(self.app, shop.once, **SETTINGS)
        self.app.teardown_appcontext(lambda error: self.session.remove())

    def route(self, path="/", **options):
        return lambda view: self.app.post(path)(self.idempotent(**options)(view))

    def write(self, what="view"):
        self.session.execute(note(what))
        self.session.commit()
        return what

    def send(self, path="/", method="POST", headers=KEY, **request):
        with self.app.test_client().open(path, method=method, headers=headers, **request) as response:
            response.get_data()
            return response


@pytest.fixture
def site(shop):
    return Site(shop)


def outcome(response):
    if response.content_type == "application/problem+json":
        return response.json["type"].removeprefix("urn:onceward:")
    return "replay" if "Idempotent-Replayed" in response.headers else response.status_code


def test_class_based_views_in_nested_blueprints(shop, site):
    class OneMethod(MethodView):
        @site.idempotent
        def post(self, number):
            return site.write("method")

        def delete(self, number):
            return "unprotected"

    class EveryMethod(MethodView):
        decorators = (site.idempotent,)

        def get(self, number):
            return "read"

        def post(self, number):
            return site.write("decorators")

    class Dispatched(View):
        methods = ("POST",)

        @site.idempotent
        def dispatch_request(self, number):
            return site.write("dispatch")

    outer, inner = Blueprint("outer", __name__), Blueprint("inner", __name__)
    for kind in (OneMethod, EveryMethod, Dispatched):
        inner.add_url_rule(f"/<int:number>/{kind.__name__}", view_func=kind.as_view(kind.__name__))
    outer.register_blueprint(inner, url_prefix="/é")
    site.app.register_blueprint(outer, url_prefix="/v1")
    site.app.wsgi_app = ProxyFix(site.app.wsgi_app)
    for name in ("OneMethod", "EveryMethod", "Dispatched"):
        answers = [site.send(f"/v1/é/1/{name}", headers={"Idempotency-Key": name}) for _ in range(2)]
        assert list(map(outcome, answers)) == [200, "replay"]
    assert shop.notes == ["decorators", "dispatch", "method"]
    unprotected = [("1/OneMethod", "DELETE"), ("1/EveryMethod", "GET"), ("x/OneMethod", "POST")]
    assert [outcome(site.send(f"/v1/é/{each}", how, {})) for each, how in unprotected] == [200, 200, 404]


def test_an_async_view_joins_the_transaction(shop, site):
    @site.route()
    async def view():
        with shop.engine.begin() as connection:
            connection.execute(note("view"))
        return "", int(request.headers["status"])

    answers = [site.send(headers={**KEY, "status": status}) for status in ("503", "201", "201")]
    assert (list(map(outcome, answers)), shop.notes) == ([503, 201, "replay"], ["view"])


@pytest.mark.parametrize("committer", ["after_request", "teardown_request"])
def test_hooks_around_the_view_write_and_commit_with_the_key(shop, site, committer):
    seen = []

    @site.app.before_request
    def authenticate():
        site.session.execute(note("before"))

    @getattr(site.app, committer)
    def commit(response):
        site.session.commit()
        seen.append(shop.notes)
        return response

    @site.route()
    def view():
        site.session.execute(note("view"))
        return "done"

    assert [outcome(site.send()), outcome(site.send())] == [200, "replay"]
    assert (seen[0], shop.notes) == ([], ["before", "view"])


def test_a_retried_attempt_starts_with_a_fresh_context_and_body(postgres_url):
    with open_shop(postgres_url) as shop:
        site, seen = Site(shop), []

        @site.route()
        def view():
            seen.append((g.get("stale"), request.form["amount"], request.files["scan"].read()))
            g.stale = site.write()
            if len(seen) == 1:
                site.session.execute(text("DO $$ BEGIN RAISE EXCEPTION USING ERRCODE = '40001'; END $$"))
            return "done"

        assert outcome(site.send(data={"amount": "10", "scan": (io.BytesIO(b"png"), "scan.png")})) == 200
        assert (seen, shop.notes) == ([(None, "10", b"png")] * 2, ["view"])


def test_work_on_close_follows_a_commit_and_nothing_else(shop, site):
    closed = []

    @site.route()
    def view():
        response = Response(site.write(), int(request.headers["status"]))
        response.call_on_close(lambda: closed.append(shop.notes))
        return response

    for status in ("503", "201", "201"):
        site.send(headers={**KEY, "status": status})
    assert closed == [["view"]]


def test_a_file_is_replayed(site):
    site.route()(lambda: send_file(io.BytesIO(b"receipt"), "text/plain"))
    assert [(outcome(each), each.data) for each in (site.send(), site.send())] == [
        (200, b"receipt"),
        ("replay", b"receipt"),
    ]


def test_refusals_of_the_key_pass_through_after_request(site):
    site.route()(site.write)

    @site.app.after_request
    def allow_origin(response):
        response.headers["Access-Control-Allow-Origin"] = "*"
        return response

    answers = [site.send(headers={}), site.send(), site.send(), site.send(data="other")]
    assert list(map(outcome, answers)) == ["missing-key", 200, "replay", "key-reused"]
    assert all(each.headers.getlist("Access-Control-Allow-Origin") == ["*"] for each in answers)


def test_a_replay_hook_that_raises_forbids_the_replay(site):
    site.route(authorize_replay=lambda request: "allowed" in request.headers or abort(404))(site.write)
    answers = [site.send(), site.send(), site.send(headers={**KEY, "allowed": "1"})]
    assert list(map(outcome, answers)) == [200, "replay-forbidden", "replay"]


def test_errors_are_problem_documents_on_unprotected_views_too(site):
    @site.app.put("/")
    def view():
        raise PreconditionFailed("Stale.")

    assert outcome(site.send(method="PUT")) == "precondition-failed"


def test_a_propagated_error_rolls_back(shop, site):
    site.app.testing = True
    site.route()(lambda: site.write() / 0)
    with pytest.raises(TypeError):
        site.send()
    assert shop.notes == []


def test_each_application_of_a_factory_has_its_own_database(tmp_path):
    idempotent, blueprint, apps = Idempotency(**SETTINGS), Blueprint("shop", __name__), []
    blueprint.post("/")(idempotent(lambda: "done"))
    with open_shop(f"sqlite:///{tmp_path}/one.db") as one, open_shop(f"sqlite:///{tmp_path}/two.db") as two:
        for shop in (one, two):
            apps.append(app := Flask(__name__))
            app.register_blueprint(blueprint)
            idempotent.init_app(app, shop.once)
        answers = [app.test_client().post("/", headers=KEY) for app in apps * 2]
    assert list(map(outcome, answers)) == [200, 200, "replay", "replay"]


def test_the_decorator_above_the_route_lets_no_request_in(shop, site):
    @site.idempotent
    @site.app.post("/")
    def pay():
        return site.write()

    for _ in range(2):
        with pytest.raises(SetupError, match="pay, whose route was made first"):
            site.send()
    with pytest.raises(SetupError, match="sync Onceward"):
        site.idempotent.init_app(Flask(__name__), "sqlite:///shop.db")
    assert shop.notes == []


def test_a_view_hidden_by_another_decorator_does_not_run(shop, site):
    hidden = site.idempotent(site.write)
    site.app.post("/")(lambda: hidden())
    assert (outcome(site.send()), shop.notes) == ("setup", [])


def test_a_missing_table_fails_the_first_request_before_its_view(sqlite_url):
    with open_shop(sqlite_url, migrated=False) as shop:
        site = Site(shop)
        site.route()(site.write)
        assert "migrate" in site.send().json["detail"]
        assert shop.notes == []


def test_outer_middleware_sees_what_the_application_left_in_the_environment(shop):
    app, logged = Flask(__name__), []
    app.before_request(lambda: request.environ.update(REMOTE_USER="ann"))
    app.post("/")(Idempotency(app, shop.once, scope=lambda: "ann", effects="database")(lambda: "paid"))
    inner = app.wsgi_app

    def log(environ, start_response):
        output = inner(environ, start_response)
        logged.append(environ.get("REMOTE_USER"))
        return output

    app.wsgi_app = log
    statuses = [app.test_client().post("/", headers=KEY, data=body).status_code for body in "aab"]
    assert (statuses, logged) == ([200, 200, 422], ["ann"] * 3)
