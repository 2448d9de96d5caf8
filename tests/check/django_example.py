"""examples/django_payments.py, which runs in one process, as a WSGI application on a database file."""

import os

from django.conf import settings
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.db import connection

from examples.django_payments import Payment, User

settings.ALLOWED_HOSTS = ["127.0.0.1"]
settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]  # each request logs in
connection.settings_dict["NAME"] = os.environ["DATABASE_URL"].removeprefix("sqlite:///")
if not connection.introspection.table_names():
    call_command("migrate", verbosity=0)
    with connection.schema_editor() as editor:
        editor.create_model(Payment)
    for name in ("ann", "bob"):
        User.objects.create_user(name, password=name)

app = get_wsgi_application()
