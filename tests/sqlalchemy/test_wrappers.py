"""The libraries built on SQLAlchemy, with their own sessions."""

import flask
import pytest
import sqlmodel
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import create_engine, text

from onceward import Onceward
from onceward.web.flask import Idempotency


class Hero(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(default=None, primary_key=True)


def test_sqlmodel(sqlite_url):
    engine = sqlmodel.create_engine(sqlite_url)
    once = Onceward(engine)
    once.migrate()
    Hero.__table__.create(engine)

    def create(conn):
        with sqlmodel.Session(engine) as session:
            session.add(hero := Hero())
            session.commit()
            session.refresh(hero)
            return hero.id

    with pytest.raises(ZeroDivisionError):
        once.atomic(lambda conn: create(conn) / 0)
    assert [once.run(create, scope="alice", operation="create", key="k").value for _ in range(2)] == [1, 1]
    with sqlmodel.Session(engine) as session:
        assert len(session.exec(sqlmodel.select(Hero)).all()) == 1
    engine.dispose()


def test_flask_sqlalchemy_with_authentication_and_a_second_engine(sqlite_url, tmp_path):
    app, audit = flask.Flask(__name__), create_engine(f"sqlite:///{tmp_path / 'audit.db'}")
    app.config["SQLALCHEMY_DATABASE_URI"] = sqlite_url
    db = SQLAlchemy(app)

    class Order(db.Model):
        id = db.Column(db.Integer, primary_key=True)

    with app.app_context():
        db.create_all()
        engine = db.engine
    once = Onceward(engine)
    once.migrate()
    idempotent = Idempotency(app, once, scope=lambda: flask.g.user, effects="database")

    @app.before_request
    def authenticate():
        flask.g.user = db.session.scalar(text("SELECT 'alice'"))

    def order():
        db.session.add(Order())
        db.session.commit()
        with audit.begin() as conn:
            conn.execute(text("CREATE TABLE IF NOT EXISTS log (line text)"))
        return "ordered"

    app.post("/strict", endpoint="strict")(idempotent(order))
    app.post("/lenient", endpoint="lenient")(idempotent(other_databases=[audit])(order))
    paths = ("/strict", "/lenient", "/lenient")
    answers = [app.test_client().post(path, headers={"Idempotency-Key": "k"}) for path in paths]
    assert [answer.status_code for answer in answers] == [500, 200, 200]
    with app.app_context():
        assert Order.query.count() == 1
    engine.dispose()
    audit.dispose()
