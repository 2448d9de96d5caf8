"""Each kind of Django view, with ATOMIC_REQUESTS on and off, spread over the databases."""

from tests.http.pairs import Pair, asgi, wsgi


def _pair(views, database, **settings):
    server = (asgi if views == "async" else wsgi)("django_app", VIEWS=views, **settings)
    name = f"django-{views}{'-atomic' if settings else ''}-{database}"
    return Pair(name, database, server, raising_keeps_commits=False)


PAIRS = [
    _pair("plain", "postgres"),
    _pair("plain", "sqlite", ATOMIC_REQUESTS="1"),
    _pair("plain", "mysql", ATOMIC_REQUESTS="1"),
    _pair("drf", "postgres", ATOMIC_REQUESTS="1"),
    _pair("drf", "sqlite"),
    _pair("drf", "mysql"),
    _pair("async", "postgres"),
]
