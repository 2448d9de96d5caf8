from django.core.cache import cache
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import TestCase
from rest_framework import permissions, routers, serializers, throttling, viewsets
from rest_framework.decorators import action, api_view, throttle_classes
from rest_framework.response import Response

from onceward.web.django import IdempotentMixin, idempotent
from tests.django.project.models import Payment
from tests.django.project.support import assert_problem, is_replay, pay, run_as


class PaymentSerializer(serializers.ModelSerializer):
    class Meta:
        model, fields = Payment, ("id", "amount")


class Small(permissions.IsAuthenticated):
    def has_object_permission(self, request, view, payment):
        return payment.amount < 1000


class Payments(IdempotentMixin, viewsets.ModelViewSet):
    queryset, serializer_class, permission_classes = Payment.objects.all(), PaymentSerializer, (Small,)

    @action(detail=True, methods=["post"])
    def refund(self, request, pk):
        refund = Payment.objects.create(amount=-self.get_object().amount)
        if "Refuse" in request.headers:
            raise serializers.ValidationError("no")
        return Response({"id": refund.pk}, status=201)

    @action(detail=False, methods=["post"])
    @idempotent(required=False)
    def tip(self, request):
        return pay()

    @idempotent
    def destroy(self, request, pk):
        return super().destroy(request, pk)


@run_as()
class ViewSets:
    def setUp(self):
        super().setUp()
        router = routers.SimpleRouter()
        router.register("payments", Payments)
        self.route(*router.urls)

    def test_create_update_and_destroy(self):
        url = f"/payments/{self.assert_once(url='/payments/').json()['id']}/"
        assert self.assert_once(200, key="2", url=url, method="patch", data={"amount": 3}).data["amount"] == 3
        assert self.send(None, url, "put").status_code == self.client.get(url).status_code == 200
        self.assert_once(204, 0, key="3", url=url, method="delete")

    def test_a_validation_error_undoes_the_writes_and_frees_the_key(self):
        url = f"/payments/{Payment.objects.create().pk}/refund/"
        assert self.send(url=url, Refuse="1").json() == ["no"]
        self.assert_once(url=url, payments=2)

    def test_a_missing_object_is_recorded(self):
        self.assert_once(404, 0, url="/payments/404/refund/")

    def test_a_replay_checks_object_permissions(self):
        url = f"/payments/{Payment.objects.create().pk}/refund/"
        self.assert_once(url=url, payments=2)
        Payment.objects.update(amount=1000)
        assert self.send(url=url).status_code == 403

    def test_an_actions_own_options_have_the_last_word(self):
        assert_problem(self.send(None, "/payments/"), 400, "missing-key")
        assert self.send(None, "/payments/tip/").status_code == 201


@run_as(TestCase)
class FunctionViews:
    def test_a_throttle_refuses_new_work_but_not_a_replay(self):
        class Once(throttling.UserRateThrottle):
            rate = "1/day"

        @self.serve
        @api_view(["POST"])
        @throttle_classes([Once])
        @idempotent
        def view(request):
            return pay()

        cache.clear()
        self.assert_once()
        assert self.send("new").status_code == 429

    def test_an_upload_that_a_permission_has_parsed(self):
        class Nosy(permissions.BasePermission):
            def has_permission(self, request, view):
                return "scan" in request.data

        @idempotent
        def view(request):
            return pay(amount=len(request.data["scan"].read()))

        view.permission_classes = [Nosy]
        self.serve(api_view(["POST"])(view))

        def upload(content):
            return self.client.post("/", {"scan": SimpleUploadedFile("a", content)}, HTTP_IDEMPOTENCY_KEY="k")

        assert upload(b"abc").status_code == 201
        assert is_replay(upload(b"abc"))
        assert_problem(upload(b"abd"), 422, "key-reused")
        assert Payment.objects.get().amount == 3

    def test_a_response_that_cannot_be_rendered_has_no_effect(self):
        @self.serve
        @api_view(["POST"])
        @idempotent
        def view(request):
            return Response({"row": Payment.objects.create()})

        assert self.send().status_code == 500
        assert Payment.objects.count() == 0
