"""One route with effects="steps" in each framework. The Then header says what goes wrong."""

import os
import signal
import time

from onceward import Onceward
from tests.steps.worker import Bank

urlpatterns = []


def handler_for(once):
    bank = Bank(os.environ["BANK"], keyed=True)
    thens = []

    @once.steps("checkout", lease=0.3)
    def checkout(op, payload):
        def send(key):
            charge = bank.charge(key, op.key)
            if thens[-1] == "die":
                signal.raise_signal(signal.SIGKILL)
            if thens[-1] == "lose":
                raise TimeoutError
            return charge

        return op.call("charge", send)

    def handle(request):
        thens.append(request.headers.get("Then"))
        return {"charge": checkout(payload={"at": time.time()}).value}

    return handle


def asgi():
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    from onceward.web.asgi import IdempotencyMiddleware

    once = Onceward(os.environ["DATABASE_URL"])
    handle = handler_for(once)
    app = Starlette(routes=[Route("/", lambda request: JSONResponse(handle(request)), methods=["POST"])])
    return IdempotencyMiddleware(app, once=once, scope=lambda asgi: "alice", effects="steps")


def fastapi():
    from fastapi import FastAPI, Request

    from onceward.web.fastapi import Idempotency

    app, once = FastAPI(), Onceward(os.environ["DATABASE_URL"])
    handle, idempotent = handler_for(once), Idempotency(app, once, scope=lambda: "alice", effects="database")

    @app.post("/")
    @idempotent(effects="steps")
    def pay(request: Request):
        return handle(request)

    return app


def flask():
    from flask import Flask, request

    from onceward.web.flask import Idempotency

    app, once = Flask(__name__), Onceward(os.environ["DATABASE_URL"])
    handle, idempotent = handler_for(once), Idempotency(app, once, scope=lambda: "alice", effects="database")

    @app.post("/")
    @idempotent(effects="steps")
    def pay():
        return handle(request)

    return app


def django():
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.http import JsonResponse
    from django.urls import path

    from tests.django.databases import database_setting

    settings.configure(
        ALLOWED_HOSTS=["*"],
        ROOT_URLCONF=__name__,
        INSTALLED_APPS=["onceward.web.django"],
        DATABASES={"default": database_setting(os.environ["DATABASE_URL"], ATOMIC_REQUESTS=True)},
        ONCEWARD={"SCOPE": lambda request: "alice", "EFFECTS": "steps"},
    )
    app = get_wsgi_application()
    from onceward.web.django import get_onceward, idempotent

    handle = handler_for(get_onceward())
    urlpatterns.append(path("", idempotent(lambda request: JsonResponse(handle(request)))))
    return app
