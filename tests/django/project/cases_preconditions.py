import time

from django.db import models
from django.db.models import F
from django.http import HttpResponse
from django.test.utils import isolate_apps
from django.urls import path

from onceward import SetupError
from onceward.web.django import check_etag, check_token, idempotent, make_etag, make_token
from tests.django.project.models import Account
from tests.django.project.support import assert_problem, pay, run_as


@idempotent
def account(request, name):
    rows = Account.objects.filter(name=name)
    if request.method == "GET":
        return HttpResponse(make_etag(request, rows.get()))
    row = check_etag(request, rows)
    row.balance -= 10
    row.save()
    return pay()


@idempotent
def transfer(request):
    rows = Account.objects.all()
    if request.method == "GET":
        return HttpResponse(make_token(request, rows, purpose="transfer"))
    check_token(request, request.headers.get("Token"), rows, purpose="transfer")
    return pay()


@run_as(atomic_requests=[False])
class Preconditions:
    def setUp(self):
        super().setUp()
        self.route(path("", transfer), path("<name>", account))
        Account.objects.bulk_create([Account(name="a"), Account(name="b")])

    def read(self, url="/"):
        return self.client.get(url).content.decode()

    def test_an_etag_holds_once_and_for_its_own_row(self):
        condition = {"If-Match": self.read("/a")}
        assert_problem(self.send(url="/a"), 428, "precondition-required")
        assert_problem(self.send(url="/b", **condition), 412, "precondition-failed")
        self.assert_once(url="/a", **condition)
        assert_problem(self.send("new", "/a", **condition), 412, "precondition-failed")
        assert Account.objects.filter(name="a", balance=90, version=2).exists()
        assert self.send("gone", "/c", **condition).status_code == 404

    @isolate_apps("tests.django.project")
    def test_a_key_that_can_return_needs_a_version_that_cannot(self):
        class Seat(models.Model):
            name = models.CharField(primary_key=True, max_length=9)
            version = models.IntegerField(default=1)
            revision = models.BigIntegerField(default=time.time_ns)

        request = self.client.get("/a").wsgi_request
        with self.assertRaisesMessage(SetupError, "never repeats"):
            make_etag(request, Seat(name="1A"))
        assert make_etag(request, Seat(name="1A"), field="revision")

    def test_a_token_holds_once(self):
        token = self.read()
        self.assert_once(Token=token)
        assert_problem(self.send("new", Token=token), 412, "precondition-failed")

    def test_a_token_goes_stale_when_any_row_changes_or_goes(self):
        rows = Account.objects.filter(name="b")
        for change in (
            lambda: rows.update(version=F("version") + 1),
            rows.delete,
            Account.objects.all().delete,
        ):
            token = self.read()
            change()
            assert_problem(self.send(Token=token), 412, "precondition-failed")
