"""Random views leave the same rows and run the same hooks, protected or not."""

import contextlib
import itertools
import random

from django.db import IntegrityError, transaction
from django.http import HttpResponse
from django.test import TransactionTestCase

from onceward.web.django import idempotent
from tests.django.project.cases_transactions import Undo
from tests.django.project.models import Account
from tests.django.project.support import run_as


class Script:
    def __init__(self, seed, in_transaction):
        self._random, self._in_transaction = random.Random(seed), in_transaction
        self._names = map(str, itertools.count())
        self.hooks = []

    def __call__(self, request):
        self._some(self._in_transaction)
        return HttpResponse(status=201)

    def _some(self, depth):
        for _ in range(self._random.randrange(1, 6)):
            name, accounts = next(self._names), Account.objects
            match self._random.randrange(8):
                case 0:
                    accounts.create(name=name)
                case 1:
                    accounts.get_or_create(name=name)
                case 2:
                    accounts.exists()
                case 3:
                    transaction.on_commit(lambda name=name: self.hooks.append(name))
                case 4 if not depth:
                    with contextlib.suppress(IntegrityError):
                        self._fail()
                case _ if depth < 3:
                    self._block(depth)

    def _block(self, depth):
        savepoint = bool(depth) or self._random.random() < 0.5
        with contextlib.suppress(IntegrityError, Undo), transaction.atomic(savepoint=savepoint):
            self._some(depth + 1)
            match self._random.randrange(4):
                case 0:
                    raise Undo
                case 1:
                    self._fail()
                case 2:
                    transaction.set_rollback(True)

    def _fail(self):
        if self._random.random() < 0.5:
            Account.objects.create(name="taken")
        Account.objects.bulk_create([Account(name="undone"), Account(name="taken")], batch_size=1)


@run_as(TransactionTestCase)
class RandomViews:
    def outcome(self, seed, protect):
        Account.objects.exclude(name="taken").delete()
        script = Script(seed, self.atomic_requests)
        self.serve(protect(lambda request: script(request)))
        response = self.send(str(seed))
        return response.content, sorted(Account.objects.values_list("name", flat=True)), script.hooks

    def test_protection_changes_nothing(self):
        Account.objects.create(name="taken")
        for seed in range(60):
            unprotected = self.outcome(seed, lambda view: view)
            assert unprotected[0] == b""
            self.assertEqual(self.outcome(seed, idempotent), unprotected, seed)
