"""Orders on Flask and Flask-SQLAlchemy. Run it with `flask --app examples.flask_orders run -p 8000`,
then send this twice:

curl -i localhost:8000/orders -H 'Authorization: Bearer ann' -H 'Idempotency-Key: 1' --json '{"item": "tea"}'
"""

import functools
import os

from flask import Blueprint, Flask, abort, current_app, g, request
from flask_sqlalchemy import SQLAlchemy

from onceward import Onceward
from onceward.sqlalchemy import RowPreconditions, next_version
from onceward.web.flask import Idempotency

USERS = {"ann": 1, "bob": 2}  # stands in for real authentication

db = SQLAlchemy()
orders = Blueprint("orders", __name__)
idempotent = Idempotency(scope=lambda: g.user_id, effects="database")


class Order(db.Model):
    __tablename__ = "orders"
    id = db.mapped_column(db.Integer, primary_key=True)
    user_id = db.mapped_column(db.Integer, nullable=False)
    item = db.mapped_column(db.String(100), nullable=False)
    version = db.mapped_column(db.Integer, nullable=False)
    __mapper_args__ = {"version_id_col": version, "version_id_generator": next_version}  # noqa: RUF012


def login_required(view):
    @functools.wraps(view)
    def authenticate(**values):
        g.user_id = USERS.get(request.authorization and request.authorization.token) or abort(401)
        return view(**values)

    return authenticate


def own_order(order_id):
    return db.first_or_404(db.select(Order).filter_by(id=order_id, user_id=g.user_id))


def preconditions():
    return RowPreconditions(current_app.extensions["once"].preconditions(), scope=g.user_id)


@orders.post("/orders")
@login_required
@idempotent
def create_order():
    order = Order(user_id=g.user_id, item=request.json["item"])
    db.session.add(order)
    db.session.commit()
    return {"id": order.id, "item": order.item}, 201


@orders.get("/orders/<int:order_id>")
@login_required
def read_order(order_id):
    order = own_order(order_id)
    return {"id": order.id, "item": order.item}, {"ETag": preconditions().etag(order)}


@orders.patch("/orders/<int:order_id>")
@login_required
@idempotent
def change_order(order_id):
    order = own_order(order_id)
    preconditions().check_etag(db.session, request.headers.get("If-Match"), order)
    order.item = request.json["item"]
    db.session.commit()
    return {"id": order.id, "item": order.item}


def create_app():
    app = Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = os.environ.get("DATABASE_URL", "sqlite:///orders.db")
    db.init_app(app)
    app.register_blueprint(orders)
    with app.app_context():
        db.create_all()
        app.extensions["once"] = once = Onceward(db.engine)
    once.migrate()
    idempotent.init_app(app, once)
    return app
