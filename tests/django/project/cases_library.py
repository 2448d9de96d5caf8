"""Functions, steps, the outbox and consumers, on Django's connection."""

import contextlib

from django.db import DataError, IntegrityError, connection, transaction
from django.http import HttpResponse, JsonResponse
from django.test import TransactionTestCase

from onceward import Item, KeyReused, Message, SetupError
from onceward.web.django import get_onceward, idempotent
from tests.django.project.cases_transactions import undone
from tests.django.project.models import Account, Payment
from tests.django.project.support import assert_problem, pay, run_as


def bill(key="k", payload=None):
    def work(conn):
        return Payment.objects.create().pk

    return get_onceward().run(work, scope="s", operation="bill", key=key, payload=payload)


def payout_steps(name, sent):
    @get_onceward().steps(name)
    def payout(op, payload):
        payment = op.atomic("reserve", lambda conn: Payment.objects.create().pk)
        op.call("send", sent.append)
        return payment

    return payout


@run_as(atomic_requests=[False])
class Library:
    def test_a_function_runs_once(self):
        first, again = bill(), bill()
        assert (again.value, again.replayed, Payment.objects.count()) == (first.value, True, 1)
        with self.assertRaises(KeyReused):
            bill(payload=1)

    def test_work_without_a_key_joins_the_applications_transaction(self):
        with undone():
            get_onceward().atomic(lambda conn: pay())
        with transaction.atomic():
            get_onceward().atomic(lambda conn: pay())
        assert Payment.objects.count() == 1

    def test_a_key_rolls_back_with_the_applications_own_transaction(self):
        with undone():
            assert (bill().replayed, bill().replayed) == (False, True)
        with transaction.atomic():
            assert not bill().replayed
        assert bill().replayed
        assert Payment.objects.count() == 1

    def test_work_that_swallows_an_error_commits_nothing(self):
        def work(conn):
            Account.objects.create(name="a")
            try:
                Account.objects.create(name="a")
            except IntegrityError:
                return "fine"

        with self.assertRaisesMessage(SetupError, "caught a database error"):
            get_onceward().run(work, scope="s", operation="o", key="k")
        with transaction.atomic(), self.assertRaises(SetupError):
            get_onceward().run(work, scope="s", operation="o", key="k")
        assert not Account.objects.exists()

    def test_a_batch(self):
        def work(conn, items):
            return [Payment.objects.create().pk for _ in items]

        items = [Item(scope="s", operation="o", key=key) for key in "aba"]
        assert [each.replayed for each in get_onceward().run_batch(work, items)] == [False, False, True]
        assert Payment.objects.count() == 2

    def test_a_consumer(self):
        consumer = get_onceward().consumer("billing", retention=60)(
            lambda conn, message: Payment.objects.create().pk
        )
        for id in "aab":
            consumer.handle(Message(id, {}))
        assert Payment.objects.count() == 2

    def test_an_event_joins_the_applications_own_transaction(self):
        outbox, sent = get_onceward().outbox, []
        with undone():
            outbox.emit("dropped")
        with transaction.atomic():
            outbox.emit("kept")
        with self.assertRaisesMessage(SetupError, "no transaction"):
            outbox.emit("alone")
        outbox.relay(sent.append).drain()
        assert [delivery.type for delivery in sent] == ["kept"]

    def test_steps_run_once_and_never_inside_a_transaction(self):
        payout = payout_steps(self.id()[-100:], sent := [])
        with transaction.atomic(), self.assertRaisesMessage(SetupError, "inside a transaction"):
            payout(scope="s", key="k", payload=1)
        assert payout(scope="s", key="k", payload=1).value == payout(scope="s", key="k", payload=1).value
        assert (len(sent), Payment.objects.count()) == (1, 1)


@run_as()
class ExternalEffects:
    def test_a_view_that_fails_is_parked_and_never_run_again(self):
        calls = []

        @self.serve
        @idempotent(effects="external")
        def view(request):
            calls.append(pay())
            raise RuntimeError

        assert self.send().status_code == 500
        assert self.send().status_code >= 409
        assert len(calls) == len(get_onceward().unfinished(parked=True)) == 1
        assert Payment.objects.count() == (0 if self.atomic_requests else 1)

    def test_steps_inside_a_view(self):
        payout = payout_steps(self.id()[-100:], sent := [])

        @self.serve
        @transaction.non_atomic_requests
        @idempotent(effects="external")
        def view(request):
            return JsonResponse({"id": payout(scope="s", key="k", payload=1).value}, status=201)

        self.assert_once()
        assert len(sent) == 1

    def test_a_retry_resumes_the_steps_of_a_view(self):
        faults, sent = [TimeoutError], []

        def send(key):
            sent.append(key)
            if faults:
                raise faults.pop()

        @get_onceward().steps("resumed " + self.id()[-100:])
        def payout(op, payload):
            payment = op.atomic("reserve", lambda conn: Payment.objects.create().pk)
            op.call("send", send)
            return payment

        self.serve(idempotent(effects="steps")(lambda request: HttpResponse(payout().value, status=201)))
        assert_problem(self.send(), 503, "outcome-unknown")
        self.assert_once()
        assert (len(sent), len(set(sent))) == (2, 1)

    def test_steps_are_refused_where_a_rollback_would_forget_them(self):
        payout = payout_steps(self.id()[-100:], sent := [])
        self.serve(idempotent(lambda request: HttpResponse(payout(scope="s", key="k", payload=1))))
        assert_problem(self.send(), 500, "setup", "inside a transaction")
        assert not sent


if connection.vendor == "postgresql":

    @run_as(TransactionTestCase)
    class OnPostgres:
        def test_a_block_that_swallows_an_error_ends_as_it_would_unprotected(self):
            def view(request):
                with transaction.atomic(), connection.cursor() as cursor:
                    response = pay()
                    with contextlib.suppress(DataError):
                        cursor.execute("SELECT 1 / 0")
                return response

            for each in (view, idempotent(view)):
                self.serve(each)
                assert self.send().status_code == (500 if self.atomic_requests else 201)
            assert not Payment.objects.exists()

        def test_prepared_statements_that_the_application_drops(self):
            @self.serve
            @idempotent
            def view(request):
                with connection.cursor() as cursor:
                    cursor.execute("DEALLOCATE ALL")
                return pay()

            self.addCleanup(connection.close)
            self.assert_once()
            self.assert_once(key="2", payments=2)

        def test_a_write_inside_a_function_is_neither_lost_nor_left_without_a_record(self):
            with connection.cursor() as cursor:
                insert = "INSERT INTO project_payment (amount) VALUES (1)"
                cursor.execute(f"CREATE OR REPLACE FUNCTION pay() RETURNS void LANGUAGE sql AS '{insert}'")

            @self.serve
            @idempotent
            def view(request):
                with connection.cursor() as cursor:
                    cursor.callproc("pay")
                with undone():
                    pay()
                return HttpResponse(status=400)

            self.assert_once(400)
