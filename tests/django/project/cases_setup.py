import io

from django.conf import settings
from django.contrib.auth.decorators import login_required
from django.core.management import call_command
from django.core.management.base import SystemCheckError
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.test import TestCase, TransactionTestCase, override_settings
from django.views import View
from rest_framework.decorators import api_view

from onceward import SetupError
from onceward.db.migrate import LIBRARY
from onceward.web.django import IdempotentMixin, get_onceward, idempotent
from tests.django.project.support import pay, run_as


def command(*arguments):
    call_command(*arguments, stdout=(output := io.StringIO()))
    return output.getvalue()


@run_as(TestCase, atomic_requests=[False])
class Mistakes:
    def test_a_decorator_that_would_do_nothing_or_skip_authentication_fails_at_import(self):
        def view(request): ...

        class Pay(View):
            def get(self, request): ...

        for wrong in (
            login_required(view),
            api_view(["POST"])(view),
            Pay.as_view(),
            Pay.dispatch,
            Pay.get,
            int,
        ):
            with self.subTest(wrong), self.assertRaises(SetupError):
                idempotent(wrong)
        with self.assertRaisesMessage(SetupError, "List it first"):
            type("Late", (View, IdempotentMixin), {})
        with self.assertRaisesMessage(SetupError, "Unknown option requried"):
            idempotent(requried=False)(view)

    def test_the_system_checks_name_what_is_wrong(self):
        self.serve(idempotent(lambda request: pay()))
        command("check")
        for given, words in [
            ({"EFFECTS": "database"}, "SCOPE"),
            ({"SCOPE": str}, "EFFECTS"),
            ({**settings.ONCEWARD, "SCOPE": "no.such"}, "cannot be imported"),
            ({**settings.ONCEWARD, "DATABASE": "nowhere"}, "DATABASES has no"),
            ({**settings.ONCEWARD, "RETENTION": -1}, "retention must be"),
            ({**settings.ONCEWARD, "wait": 1}, "has no 'wait'"),
        ]:
            with override_settings(ONCEWARD=given), self.assertRaisesMessage(SystemCheckError, words):
                command("check")

    def test_a_class_with_nothing_to_protect_fails_the_checks(self):
        self.serve(type("Replace", (IdempotentMixin, View), {"put": lambda *given: pay()}).as_view())
        with self.assertRaisesMessage(SystemCheckError, "no PATCH or POST handler"):
            command("check")

    def test_tables_that_are_out_of_date_fail_the_checks(self):
        self.route()
        command("check", "--database=default")
        with connection.cursor() as cursor:
            cursor.execute("DELETE FROM onceward_migrations WHERE version > 1")
        with self.assertRaisesMessage(SystemCheckError, "onceward.E003"):
            command("check", "--database=default")


@run_as(TransactionTestCase, atomic_requests=[False])
class Commands:
    databases = "__all__"

    def test_each_library_migration_has_a_django_migration(self):
        found = MigrationLoader(None).disk_migrations
        own = [found[key].operations[0].version for key in sorted(found) if key[0] == "onceward"]
        assert own == [version for version, _ in LIBRARY.versions(get_onceward()._store.dialect)]
        assert "No changes" in command("makemigrations", "--dry-run", "onceward")
        assert "onceward_records" in command("sqlmigrate", "onceward", "0001")

    def test_migrating_back_and_forth_keeps_the_keys(self):
        self.serve(idempotent(lambda request: pay()))
        first = self.send()
        command("migrate", "onceward", "zero")
        command("migrate")
        assert self.send().content == first.content

    def test_purge_removes_only_expired_records(self):
        for key in ("kept", "old"):
            get_onceward().run(lambda conn: 1, scope="s", operation="o", key=key)
        with connection.cursor() as cursor:
            cursor.execute("UPDATE onceward_records SET expires_at_ms = 1 WHERE idempotency_key = 'old'")
        assert command("onceward_purge") == "Expired records removed: 1\n"
        assert get_onceward().look_up(scope="s", operation="o", key="kept")

    def test_flush_forgets_keys_with_the_rows_they_made(self):
        get_onceward().run(lambda conn: 1, scope="s", operation="o", key="k")
        command("flush", "--no-input")
        assert get_onceward().look_up(scope="s", operation="o", key="k") is None
