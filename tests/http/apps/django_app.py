"""Django with function, async or REST framework views, as VIEWS says."""

import contextlib
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.exceptions import BadRequest
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.http import Http404, HttpResponse, StreamingHttpResponse
from django.urls import path

from tests.django.databases import database_setting
from tests.http.contract import DATABASE_URL, OPTIONS, ROUTES, caller_query, play, play_async

VIEWS = os.environ["VIEWS"]
DATABASE = database_setting(
    DATABASE_URL,
    ATOMIC_REQUESTS="ATOMIC_REQUESTS" in os.environ,
    CONN_MAX_AGE=0 if VIEWS == "async" else None,
    CONN_HEALTH_CHECKS=VIEWS != "async",  # a pool backs off for longer with each dead connection
)
if VIEWS == "async":
    DATABASE["OPTIONS"] = {"pool": {"min_size": 1, "max_size": 10}}
settings.configure(
    SECRET_KEY="test",
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=["onceward.web.django"],
    MIDDLEWARE=[f"{__name__}.Conflicts"],
    DATABASES={"default": DATABASE},
    ONCEWARD={
        "SCOPE": lambda request: request.auth,
        "EFFECTS": "database",
        **{name.upper(): value for name, value in OPTIONS.items()},
    },
    REST_FRAMEWORK={"UNAUTHENTICATED_USER": None},
    LOGGING={
        "version": 1,
        "handlers": {"all": {"class": "logging.StreamHandler"}},
        "root": {"handlers": ["all"]},
    },
)
django.setup()

# These read the settings.
from django.utils.deprecation import MiddlewareMixin  # noqa: E402
from rest_framework import authentication, exceptions, views  # noqa: E402

from onceward.web.django import IdempotentMixin, get_onceward, idempotent  # noqa: E402


class Undo(Exception):
    pass


class Conflict(BadRequest):
    """Django has no error for 409."""


class Conflicts(MiddlewareMixin):
    def process_exception(self, request, error):
        return HttpResponse(status=409) if isinstance(error, Conflict) else None


def query(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else []


class Handler:
    sleep = staticmethod(time.sleep)
    on_commit = staticmethod(transaction.on_commit)

    def __init__(self):
        self.stack, self.open = contextlib.ExitStack(), False
        self.mark_final, self.preconditions = get_onceward().mark_final, get_onceward().preconditions

    def sql(self, statement):
        if not self.open:
            self.stack.enter_context(transaction.atomic())
            self.open = True
        return query(statement)

    def commit(self):
        self.open = False
        self.stack.close()

    def rollback(self):
        self.open = False
        with contextlib.suppress(Undo), self.stack:
            raise Undo

    def refuse(self, status):
        if VIEWS != "drf":
            raise {400: BadRequest, 404: Http404, 409: Conflict}[status]
        error = exceptions.APIException()
        error.status_code = status
        raise error


class AsyncHandler(Handler):
    def __init__(self):
        super().__init__()
        for name in ("sql", "commit", "rollback", "sleep", "preconditions"):
            setattr(self, name, sync_to_async(getattr(self, name)))
        self.on_commit = get_onceward().on_commit


def respond(reply):
    if reply.streamed:
        return StreamingHttpResponse([reply.body], status=reply.status, headers=reply.headers)
    return HttpResponse(reply.body, status=reply.status, headers=reply.headers)


def view(request):
    return respond(play(Handler(), request.headers))


async def async_view(request):
    return respond(await play_async(AsyncHandler(), request.headers))


def authenticate(request):
    rows = query(caller_query(request.headers.get("Authorization")))
    request.auth = rows[0][0] if rows else None
    return bool(rows)


def authenticated(inner):
    def check(request):
        return inner(request) if authenticate(request) else HttpResponse(status=401)

    async def check_async(request):
        return (
            await inner(request) if await sync_to_async(authenticate)(request) else HttpResponse(status=401)
        )

    return functools.wraps(inner)(check_async if VIEWS == "async" else check)


class Bearer(authentication.BaseAuthentication):
    def authenticate(self, request):
        if not authenticate(request._request):
            raise exceptions.AuthenticationFailed
        return object(), request._request.auth

    def authenticate_header(self, request):
        return "Bearer"


def protected(options):
    if VIEWS != "drf":
        return authenticated(idempotent(**options)(async_view if VIEWS == "async" else view))

    class Do(IdempotentMixin, views.APIView):
        authentication_classes = (Bearer,)
        idempotency: ClassVar = options

        def post(self, request):
            return view(request)

        patch = post

    return Do.as_view()


urlpatterns = [
    path("open", transaction.non_atomic_requests(async_view if VIEWS == "async" else view)),
    *(path(route[1:], protected(options)) for route, options in ROUTES.items()),
]

with ThreadPoolExecutor(1) as thread:  # uvicorn imports this inside its event loop
    thread.submit(call_command, "migrate", verbosity=0).result()
app = get_asgi_application() if VIEWS == "async" else get_wsgi_application()
