"""One transfer on Django's ORM, as a plain or a REST framework view, under the protection in CONTESTANT."""

import json
import os

import django
from django.conf import settings
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.db import connection, models, transaction
from django.http import JsonResponse
from django.urls import path

from tests.django.databases import database_setting

VIEW, _, PROTECTION = os.environ["CONTESTANT"].partition("-")
APPS = {"unprotected": [], "onceward": ["onceward.web.django"], "idempotency": ["drf_idempotency"]}

settings.configure(
    SECRET_KEY="bench",
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=APPS[PROTECTION],
    DATABASES={"default": database_setting(os.environ["DATABASE_URL"], CONN_MAX_AGE=None)},
    ONCEWARD={"SCOPE": lambda request: "bench", "EFFECTS": "database"},
    REST_FRAMEWORK={
        "UNAUTHENTICATED_USER": None,
        "DEFAULT_AUTHENTICATION_CLASSES": [],
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    },
)
django.setup()


class Account(models.Model):
    id = models.TextField(primary_key=True)
    balance = models.BigIntegerField()

    class Meta:
        app_label, db_table = "bench", "accounts"


class Transfer(models.Model):
    id = models.BigAutoField(primary_key=True)
    source = models.TextField()
    target = models.TextField()
    amount = models.BigIntegerField()

    class Meta:
        app_label, db_table = "bench", "transfers"


@transaction.atomic
def move_money(order):
    """The answer's body and status."""
    source, target, amount = order["from"], order["to"], order["amount"]
    if not Account.objects.filter(pk=source, balance__gte=amount).update(
        balance=models.F("balance") - amount
    ):
        return {"error": "insufficient funds"}, 402
    Account.objects.filter(pk=target).update(balance=models.F("balance") + amount)
    return {"id": Transfer.objects.create(source=source, target=target, amount=amount).pk, **order}, 201


def protect(view):
    if PROTECTION == "onceward":
        from onceward.web.django import idempotent

        return idempotent(view)
    return view


def plain_view():
    def create_transfer(request):
        body, status = move_money(json.loads(request.body))
        return JsonResponse(body, status=status)

    return protect(create_transfer)


def rest_view():
    from rest_framework.decorators import api_view
    from rest_framework.response import Response

    return api_view(["POST"])(protect(lambda request: Response(*move_money(request.data))))


if PROTECTION == "idempotency":  # as its documentation sets it up, with records in the same database
    settings.MIDDLEWARE = ["drf_idempotency.middleware.IdempotencyMiddleware"]

urlpatterns = [path("transfers", rest_view() if VIEW == "drf" else plain_view())]
call_command("migrate", verbosity=0)
connection.close()
app = get_wsgi_application()
