"""One transfer on Django and REST framework, beside the same view unprotected and under drf-idempotency."""

import contextlib
from collections.abc import Iterator
from functools import partial

from bench.harness import Stage, Suite
from bench.transfers import LOADS, TransferServer, create_books, read_books
from tests.support.processes import gunicorn

CONTESTANTS = ("django-unprotected", "django-onceward", "drf-unprotected", "drf-onceward", "drf-idempotency")
THREADS = 4


@contextlib.contextmanager
def site(name: str, stage: Stage) -> Iterator[TransferServer]:
    with stage.postgres.database() as url:
        create_books(url, stage.settings.accounts)
        env = {"CONTESTANT": name, "DATABASE_URL": url}
        with gunicorn("bench.apps.django_site:app", "--threads", THREADS, env=env) as process:
            replays = not name.endswith("unprotected")
            yield TransferServer(process, stage.settings, partial(read_books, url), replays=replays)


SUITE = Suite(
    contestants={name: partial(site, name) for name in CONTESTANTS},
    loads=LOADS,
    baselines=["drf-idempotency"],
    controls={
        "django-onceward": "django-unprotected",
        "drf-onceward": "drf-unprotected",
        "drf-idempotency": "drf-unprotected",
    },
)
