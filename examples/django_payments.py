"""A Django REST framework viewset whose payments are safe to retry, in one file.

python examples/django_payments.py
"""

import django
from django.conf import settings

settings.configure(
    SECRET_KEY="example",
    ALLOWED_HOSTS=["testserver"],
    ROOT_URLCONF=__name__,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "onceward.web.django"],
    ONCEWARD={"SCOPE": lambda request: request.user.pk, "EFFECTS": "database"},
)
django.setup()

# ruff: noqa: E402 (these imports read the settings)
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, models, transaction
from rest_framework import permissions, routers, serializers, viewsets
from rest_framework.test import APIClient

from onceward.testing import Endpoint
from onceward.web.django import IdempotentMixin


class Payment(models.Model):
    payer = models.ForeignKey(User, models.PROTECT)
    amount = models.PositiveIntegerField()

    class Meta:
        app_label = "example"


class PaymentSerializer(serializers.ModelSerializer):
    class Meta:
        model = Payment
        fields = ("id", "amount")


class PaymentViewSet(IdempotentMixin, viewsets.ModelViewSet):
    serializer_class = PaymentSerializer
    permission_classes = (permissions.IsAuthenticated,)

    def get_queryset(self):
        return Payment.objects.filter(payer=self.request.user)

    def perform_create(self, serializer):
        payment = serializer.save(payer=self.request.user)
        transaction.on_commit(lambda: print(f"Receipt sent for payment {payment.pk}"))


router = routers.SimpleRouter()
router.register("payments", PaymentViewSet, basename="payment")
urlpatterns = router.urls


def main():
    call_command("migrate", verbosity=0)
    with connection.schema_editor() as editor:
        editor.create_model(Payment)
    client = APIClient()
    client.force_authenticate(User.objects.create(username="ann"))

    def pay(key, amount=100):
        return client.post("/payments/", {"amount": amount}, format="json", headers={"Idempotency-Key": key})

    print("First:", pay("order-1").json())
    retry = pay("order-1")
    print("Retry:", retry.json(), "replayed:", retry["Idempotent-Replayed"])
    print("Another amount:", pay("order-1", 999).json()["title"])
    print("Payments:", Payment.objects.count())

    Endpoint(pay, Payment.objects.count).assert_survives_crash()
    print("A crash and its retry made one more.")


if __name__ == "__main__":
    main()
