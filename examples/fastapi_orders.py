"""Orders on FastAPI and SQLAlchemy. Run it with `uvicorn examples.fastapi_orders:app`, then send this twice:

curl -i localhost:8000/orders -H 'Authorization: Bearer ann' -H 'Idempotency-Key: 1' --json '{"item": "tea"}'
"""

import os
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from sqlalchemy import String, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from onceward import Onceward
from onceward.sqlalchemy import RowPreconditions, next_version
from onceward.web.fastapi import Idempotency

USERS = {"ann": 1, "bob": 2}  # stands in for real authentication

engine = create_engine(os.environ.get("DATABASE_URL", "sqlite:///orders.db"))


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    user_id: Mapped[int]
    item: Mapped[str] = mapped_column(String(100))
    version: Mapped[int] = mapped_column()
    __mapper_args__ = {"version_id_col": version, "version_id_generator": next_version}  # noqa: RUF012


class Choice(BaseModel):
    item: str


def get_session():
    with Session(engine) as session:
        yield session


def current_user_id(credentials: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> int:
    if credentials.credentials not in USERS:
        raise HTTPException(401)
    return USERS[credentials.credentials]


SessionDep = Annotated[Session, Depends(get_session)]
UserId = Annotated[int, Depends(current_user_id)]


def own_order(order_id: int, session: SessionDep, user_id: UserId) -> Order:
    order = session.get(Order, order_id)
    if order is None or order.user_id != user_id:
        raise HTTPException(404)
    return order


OwnOrder = Annotated[Order, Depends(own_order)]

Base.metadata.create_all(engine)
app = FastAPI()

once = Onceward(engine)
once.migrate()
idempotent = Idempotency(app, once, scope=current_user_id, effects="database")


@app.post("/orders", status_code=201)
@idempotent
def create_order(choice: Choice, session: SessionDep, user_id: UserId):
    order = Order(user_id=user_id, item=choice.item)
    session.add(order)
    session.commit()
    return {"id": order.id, "item": order.item}


@app.get("/orders/{order_id}")
def read_order(order: OwnOrder, response: Response):
    response.headers["ETag"] = RowPreconditions(once.preconditions(), scope=order.user_id).etag(order)
    return {"id": order.id, "item": order.item}


@app.patch("/orders/{order_id}")
@idempotent
def change_order(
    order: OwnOrder, choice: Choice, session: SessionDep, if_match: Annotated[str | None, Header()] = None
):
    RowPreconditions(once.preconditions(), scope=order.user_id).check_etag(session, if_match, order)
    order.item = choice.item
    session.commit()
    return {"id": order.id, "item": order.item}
