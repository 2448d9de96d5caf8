"""The URLconf, which each test fills, and what the tests share."""

import sys

from django.contrib.auth.models import User
from django.db import connection
from django.http import JsonResponse
from django.test import TestCase, TransactionTestCase
from django.urls import clear_url_caches, path

from tests.django.project.models import Payment

urlpatterns = []


def pay(**fields):
    return JsonResponse({"id": Payment.objects.create(**fields).pk}, status=201)


def is_replay(response):
    return response.headers.get("Idempotent-Replayed") == "true"


def assert_problem(response, status, code, words=""):
    assert response.status_code == status, response.content
    assert response.json()["type"] == f"urn:onceward:{code}"
    assert words in response.json()["detail"], response.content


class Site:
    atomic_requests = False

    def setUp(self):
        self.user = User.objects.create(username="ann")
        self.client.force_login(self.user)
        self.client.raise_request_exception = False
        connection.settings_dict["ATOMIC_REQUESTS"] = self.atomic_requests
        self.addCleanup(connection.settings_dict.update, ATOMIC_REQUESTS=False)

    def route(self, *patterns):
        urlpatterns[:] = patterns
        clear_url_caches()

    def serve(self, view):
        self.route(path("", view))
        return view

    def send(self, key="k", url="/", method="post", data=None, **headers):
        headers |= {} if key is None else {"Idempotency-Key": key}
        request = getattr(self.client, method)
        return request(url, data or {"amount": 10}, content_type="application/json", headers=headers)

    def assert_once(self, status=201, payments=1, **request):
        first, retry = self.send(**request), self.send(**request)
        assert (first.status_code, is_replay(first)) == (status, False), first.content
        assert (retry.status_code, is_replay(retry), retry.content) == (status, True, first.content)
        assert Payment.objects.count() == payments
        return first


def run_as(*bases, atomic_requests=(False, True)):
    """Adds a test class for each base, with ATOMIC_REQUESTS off and on."""

    def add(cases):
        for base in bases or (TestCase, TransactionTestCase):
            for atomic in atomic_requests:
                name = f"{cases.__name__}In{'Atomic' * atomic}{base.__name__}"
                members = {"atomic_requests": atomic, "__module__": cases.__module__}
                setattr(sys.modules[cases.__module__], name, type(name, (cases, Site, base), members))
        return cases

    return add
