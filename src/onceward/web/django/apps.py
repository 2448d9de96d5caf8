from django.apps import AppConfig
from django.core import checks
from django.core.signals import setting_changed
from django.db import connections
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate

from onceward.db.drivers.django.guard import guard_connection
from onceward.web.django import config, schema
from onceward.web.django.checks import check_tables, check_views


class OncewardConfig(AppConfig):
    name = config.APP
    label = schema.LABEL
    verbose_name = "Onceward"

    def ready(self) -> None:
        config.setting()  # servers run no system checks, and a misspelt key should stop them too
        connection_created.connect(guard_connection)
        for connection in connections.all(initialized_only=True):
            guard_connection(connection)
        setting_changed.connect(config.forget)
        post_migrate.connect(schema.after_migrate_or_flush, sender=self)
        checks.register(check_views, checks.Tags.urls)
        checks.register(check_tables, checks.Tags.database)
