"""Django and Django REST framework. Add this package to INSTALLED_APPS, and set ONCEWARD."""

from onceward.web.django.config import get_onceward
from onceward.web.django.decorators import IdempotentMixin, idempotent
from onceward.web.django.versions import check_etag, check_token, make_etag, make_token

__all__ = [
    "IdempotentMixin",
    "check_etag",
    "check_token",
    "get_onceward",
    "idempotent",
    "make_etag",
    "make_token",
]
