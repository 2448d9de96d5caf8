"""Flask and Flask-SQLAlchemy, from a factory. Authentication queries `db.session`, unless CACHED."""

import functools
import os

from flask import Blueprint, Flask, Response, abort, current_app, g, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import text

from onceward import Onceward
from onceward.web.flask import Idempotency
from tests.http.apps.engines import POOLING, SYNC_DRIVERS, SessionHandler, prepare, url_for
from tests.http.contract import KNOWN_CALLERS, OPTIONS, ROUTES, caller_query, play

db = SQLAlchemy()
idempotent = Idempotency(scope=lambda: g.caller, effects="database")
blueprint = Blueprint("site", __name__)


def login_required(view):
    @functools.wraps(view)
    def authenticate():
        authorization = request.headers.get("Authorization")
        cached = KNOWN_CALLERS.get(authorization) if os.environ.get("CACHED") else None
        g.caller = cached or db.session.scalar(text(caller_query(authorization)))
        return abort(401) if g.caller is None else view()

    return authenticate


@blueprint.post("/open")
def view():
    reply = play(SessionHandler(current_app.extensions["once"], db.session, abort), request.headers)
    return Response(iter([reply.body]) if reply.streamed else reply.body, reply.status, reply.headers)


for path, options in ROUTES.items():
    blueprint.add_url_rule(path, path, login_required(idempotent(**options)(view)), methods=["POST", "PATCH"])


def create_app():
    app = Flask(__name__)
    app.config.update(SQLALCHEMY_DATABASE_URI=url_for(SYNC_DRIVERS), SQLALCHEMY_ENGINE_OPTIONS=POOLING)
    db.init_app(app)
    with app.app_context():
        prepare(db.engine)
        app.extensions["once"] = once = Onceward(db.engine, **OPTIONS)
    once.migrate()
    idempotent.init_app(app, once)
    app.register_blueprint(blueprint)
    return app


app = create_app()
