from django.db import transaction
from django.http import JsonResponse

from onceward.testing import Endpoint
from onceward.web.django import idempotent
from tests.django.project.models import Payment
from tests.django.project.support import pay, run_as


def trials(endpoint):
    return endpoint.assert_survives_lost_answer, endpoint.assert_survives_race, endpoint.assert_survives_crash


@run_as()
class Helpers:
    def test_protected_views_pass(self):
        @transaction.non_atomic_requests
        async def async_view(request):
            return JsonResponse({"id": (await Payment.objects.acreate()).pk})

        for view in (lambda request: pay(), async_view):
            for effects in ("database", "external"):
                self.serve(idempotent(effects=effects)(view))
                for trial in trials(Endpoint(self.send, Payment.objects.count)):
                    trial()

    def test_an_unprotected_view_fails_each(self):
        self.serve(lambda request: pay())
        for trial in trials(Endpoint(self.send, Payment.objects.count)):
            with self.assertRaisesMessage(AssertionError, "unprotected"):
                trial()
