import contextlib
from unittest import mock

from asgiref.sync import sync_to_async
from django.db import IntegrityError, connection, connections, transaction
from django.http import Http404, HttpResponse
from django.test import TestCase, TransactionTestCase

from onceward.core.ports import Fault
from onceward.core.store import Store
from onceward.web.django import get_onceward, idempotent
from tests.django.project.models import Account, Payment
from tests.django.project.support import assert_problem, pay, run_as


class Undo(Exception):
    pass


@contextlib.contextmanager
def undone():
    with contextlib.suppress(Undo), transaction.atomic():
        yield
        raise Undo


@run_as()
class Transactions:
    databases = "__all__"

    def test_a_block_that_rolls_back_takes_only_its_own_writes(self):
        @self.serve
        @idempotent
        def view(request):
            with undone():
                pay(amount=1)
            pay(amount=2)
            with undone():
                pay(amount=3)
            return pay(amount=4)

        self.assert_once(payments=2)
        assert sorted(Payment.objects.values_list("amount", flat=True)) == [2, 4]

    def test_an_integrity_error_in_a_block_takes_only_that_block(self):
        Account.objects.create(name="taken")

        @self.serve
        @idempotent
        def view(request):
            for _ in range(2):  # after a read, and then after a write
                assert Account.objects.exists()
                with contextlib.suppress(IntegrityError), transaction.atomic():
                    pay()
                    Account.objects.create(name="taken")
                response = pay()
            return response

        self.assert_once(payments=2)

    def test_an_event_survives_a_later_block_that_rolls_back(self):
        @self.serve
        @idempotent
        def view(request):
            get_onceward().outbox.emit("kept")
            with undone():
                get_onceward().outbox.emit("dropped")
            return HttpResponse(status=400)

        self.assert_once(400, 0)
        assert [event.type for event in get_onceward().outbox.events()] == ["kept"]

    def test_a_raised_404_is_recorded_without_its_writes(self):
        @self.serve
        @idempotent
        def view(request):
            pay()
            raise Http404

        self.assert_once(404, 0)

    def test_a_400_whose_writes_rolled_back_leaves_the_key_free(self):
        @self.serve
        @idempotent
        def view(request):
            with undone():
                pay()
            return HttpResponse(status=400) if "Refuse" in request.headers else pay()

        assert self.send(Refuse="1").status_code == 400
        self.assert_once()

    def test_a_caught_integrity_error_becomes_a_refusal(self):
        Account.objects.create(name="taken")

        @self.serve
        @idempotent
        def view(request):
            try:
                Account.objects.create(name="taken")
            except IntegrityError:
                return HttpResponse(status=409)

        self.assert_once(409, 0)

    def test_code_that_writes_on_another_database_is_refused_even_if_it_catches_that(self):
        def view(request):
            with contextlib.suppress(Exception), transaction.atomic("other"):
                Payment.objects.using("other").create()
            return pay()

        self.serve(idempotent(view))
        assert_problem(self.send(), 500, "setup", "other_databases=['other']")
        assert (Payment.objects.count(), Payment.objects.using("other").count()) == (0, 0)
        self.serve(idempotent(other_databases=["other"])(view))
        self.assert_once()
        assert Payment.objects.using("other").count() == 1

    def test_a_commit_by_hand_is_refused(self):
        @self.serve
        @idempotent
        def view(request):
            response = pay()
            with contextlib.suppress(Exception), connection.cursor() as cursor:
                cursor.execute("/* now */ commit")
            return response

        assert_problem(self.send(), 500, "setup", "ended Onceward's transaction")
        assert Payment.objects.count() == 0

    def test_a_transaction_around_the_decorator_is_refused(self):
        self.serve(transaction.atomic(idempotent(lambda request: pay())))
        assert_problem(self.send(), 500, "setup", "below @idempotent")

    def test_a_rerun_finds_the_request_and_its_rows_as_they_were(self):
        Account.objects.create(name="a")
        conflicts = [Undo(), Undo()]

        @idempotent
        def view(request, account):
            account.balance -= len(request.read()) + request.session["cart"].pop()
            account.save()
            if conflicts:
                raise conflicts.pop()
            return pay()

        def classify(store, error):
            return Fault.CONFLICT if isinstance(error, Undo) else None

        @self.serve
        def outer(request):
            if "Cart" in request.headers:
                request.session["cart"] = [1]
            return view(request, Account.objects.get())

        session = self.client.session
        session["cart"] = [2]
        session.save()
        with mock.patch.object(Store, "classify", classify):
            self.assert_once()
            conflicts += Undo(), Undo()
            self.assert_once(key="2", payments=2, Cart="1")
        assert Account.objects.get().balance == 100 - 2 * len('{"amount": 10}') - 3


@run_as(atomic_requests=[False])
class Autocommit:
    def test_a_view_may_carry_on_after_its_first_write_fails(self):
        Account.objects.create(name="taken", balance=7)

        @self.serve
        @idempotent
        def view(request):
            with contextlib.suppress(IntegrityError):
                Account.objects.create(name="taken")
            return pay(amount=Account.objects.get().balance)

        self.assert_once()

    def test_a_caught_integrity_error_leaves_earlier_writes(self):
        @self.serve
        @idempotent
        def view(request):
            for _ in range(3):
                pay()
                with contextlib.suppress(IntegrityError):
                    Account.objects.create(name="taken")
                with transaction.atomic():
                    response = pay()
                with undone():
                    pay()
                with contextlib.suppress(IntegrityError):
                    Account.objects.create(name="taken")
            return response

        self.assert_once(payments=6)
        assert Account.objects.count() == 1

    def test_a_caught_integrity_error_leaves_a_write_that_django_did_not_see(self):
        Account.objects.create(name="taken")

        @self.serve
        @idempotent
        def view(request):
            with connection.cursor() as cursor:  # as callproc() and copy() do
                cursor.cursor.execute("INSERT INTO project_payment (amount) VALUES (1)")
            with contextlib.suppress(IntegrityError):
                Account.objects.create(name="taken")
            return pay()

        self.assert_once(payments=2)

    def test_a_view_that_asks_for_a_rollback_commits_nothing(self):
        Account.objects.create(name="taken")

        @self.serve
        @idempotent
        def view(request):
            response = pay()
            try:
                Account.objects.create(name="taken")
            except IntegrityError:
                transaction.set_rollback(True)
            return response

        assert_problem(self.send(), 500, "setup", "transaction.atomic()")
        assert Payment.objects.count() == 0

    def test_a_durable_block_is_allowed_but_not_silently_undone(self):
        @self.serve
        @idempotent
        def view(request):
            with transaction.atomic(durable=True):
                response = pay()
            if "Refuse" in request.headers:
                raise Http404
            return response

        assert_problem(self.send(Refuse="1"), 500, "setup", "durable=True")
        self.assert_once()


@run_as(TransactionTestCase, atomic_requests=[False])
class RealAutocommit:
    def test_a_failed_bulk_create_is_undone_whole_and_alone(self):
        @self.serve
        @idempotent
        def view(request):
            response = pay()
            with contextlib.suppress(IntegrityError):
                Account.objects.bulk_create([Account(name=name) for name in "abb"], batch_size=1)
            return response

        self.assert_once()
        assert Account.objects.count() == 0


def hooking_view(calls):
    @idempotent
    def view(request):
        transaction.on_commit(lambda: calls.append(("django", connection.in_atomic_block)))
        with undone():
            transaction.on_commit(lambda: calls.append("dropped"))
            get_onceward().on_commit(lambda: calls.append("dropped"))
        get_onceward().on_commit(lambda: calls.append(("onceward", Payment.objects.count())))
        return HttpResponse(status=503) if "Fail" in request.headers else pay()

    return view


@run_as(TransactionTestCase)
class RealCommits:
    def test_hooks_run_once_in_order_after_the_commit(self):
        self.serve(hooking_view(calls := []))
        assert self.send(Fail="1").status_code == 503
        self.assert_once()
        assert calls == [("django", False), ("onceward", 1)]

    def test_a_failing_hook_leaves_the_answer_standing(self):
        @self.serve
        @idempotent
        def view(request):
            transaction.on_commit(lambda: 1 / 0)
            return pay()

        self.assert_once()

    def test_a_write_from_another_thread_is_refused(self):
        def elsewhere():
            try:
                return pay()
            finally:
                connections.close_all()

        @self.serve
        @transaction.non_atomic_requests
        @idempotent
        async def view(request):
            return await sync_to_async(elsewhere, thread_sensitive=False)()

        assert_problem(self.send(), 500, "setup", "another thread")
        assert Payment.objects.count() == 0


@run_as(TransactionTestCase, atomic_requests=[True])
class AtomicRequests:
    def test_locks_taken_above_the_decorator_are_not_silently_dropped(self):
        inner = idempotent(lambda request: pay())

        @self.serve
        def view(request):
            list(Account.objects.select_for_update())
            return inner(request)

        if connection.features.has_select_for_update:
            assert_problem(self.send(), 500, "setup", "locked rows")
        else:
            self.assert_once()


@run_as(TestCase)
class UnderTestCase:
    def test_hooks_are_captured_as_usual(self):
        self.serve(hooking_view(calls := []))
        with self.captureOnCommitCallbacks(execute=True) as hooks:
            self.assert_once()
        assert (len(hooks), calls) == (2, [("django", True), ("onceward", 1)])

    def test_counts_of_queries_are_unchanged(self):
        def view(request):
            with transaction.atomic():
                return pay(amount=request.user.pk)

        for each in (view, idempotent(view)):
            self.serve(each)
            with self.assertNumQueries(7 if self.atomic_requests else 5):
                assert self.send().status_code == 201
