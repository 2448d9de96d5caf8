"""Orders on Starlette and SQLAlchemy's async engine, under the ASGI middleware.
Run it with `uvicorn examples.asgi_orders:app`, then send this twice:

curl -i localhost:8000/orders -H 'Authorization: Bearer ann' -H 'Idempotency-Key: 1' --json '{"item": "tea"}'
"""

import contextlib
import os

from sqlalchemy import String
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, AuthenticationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from onceward import AsyncOnceward
from onceward.sqlalchemy import RowPreconditions, next_version
from onceward.web.asgi import IdempotencyMiddleware

USERS = {"Bearer ann": 1, "Bearer bob": 2}  # stands in for real authentication

engine = create_async_engine(os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///orders.db"))
Session = async_sessionmaker(engine, expire_on_commit=False)
once = AsyncOnceward(engine)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    user_id: Mapped[int]
    item: Mapped[str] = mapped_column(String(100))
    version: Mapped[int] = mapped_column()
    __mapper_args__ = {"version_id_col": version, "version_id_generator": next_version}  # noqa: RUF012


class Users(AuthenticationBackend):
    async def authenticate(self, connection):
        if (user_id := USERS.get(connection.headers.get("Authorization"))) is None:
            raise AuthenticationError
        return AuthCredentials(), user_id


async def create_order(request):
    order = Order(user_id=request.user, item=(await request.json())["item"])
    async with Session.begin() as session:
        session.add(order)
    return JSONResponse({"id": order.id, "item": order.item}, 201)


async def read_or_change_order(request):
    preconditions = RowPreconditions(await once.preconditions(), scope=request.user)
    async with Session() as session:
        order = await session.get(Order, request.path_params["id"])
        if order is None or order.user_id != request.user:
            raise HTTPException(404)
        if request.method == "PATCH":
            await preconditions.check_etag(session, request.headers.get("If-Match"), order)
            order.item = (await request.json())["item"]
            await session.commit()
        return JSONResponse({"id": order.id, "item": order.item}, headers={"ETag": preconditions.etag(order)})


@contextlib.asynccontextmanager
async def lifespan(app):
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    await once.migrate()
    yield
    await engine.dispose()


app = Starlette(
    routes=[
        Route("/orders", create_order, methods=["POST"]),
        Route("/orders/{id:int}", read_or_change_order, methods=["GET", "PATCH"]),
    ],
    middleware=[
        Middleware(AuthenticationMiddleware, backend=Users(), on_error=lambda *_: Response(status_code=401)),
        Middleware(IdempotencyMiddleware, once=once, scope=lambda asgi: asgi["user"], effects="database"),
    ],
    lifespan=lifespan,
)
