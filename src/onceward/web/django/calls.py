"""One request's way through a protected view."""

import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

from django.core.signals import got_request_exception
from django.db import connections
from django.db.transaction import atomic
from django.http import HttpResponseBase

from onceward.core.errors import OncewardError, SetupError
from onceward.core.http import Exchange, problem_answer, stream_refused
from onceward.core.keys import split_joined
from onceward.core.ports import Fault
from onceward.core.records import Answer
from onceward.core.runner import SYNC, run_sync
from onceward.core.transaction import Transaction
from onceward.db.drivers.django.driver import application_blocks
from onceward.db.drivers.django.links import DjangoLink
from onceward.hops.external import RouteLease
from onceward.web.django.config import Policy
from onceward.web.django.messages import KEY_VARIABLE, claim_for, to_answer, to_response
from onceward.web.django.reruns import Snapshot
from onceward.web.django.transactions import as_in_autocommit, outside_atomic_request, sharing_base_savepoint
from onceward.web.django.views import PlainView
from onceward.web.exchanges import open_exchange

log = logging.getLogger("onceward")

_ATTEMPT_FAULTS = (Fault.CONFLICT, Fault.CONTENDED, Fault.LOST)


class Call:
    _exchange: Exchange

    def __init__(
        self, policy: Policy, view: PlainView, handler: Callable[[], Any], arguments: Iterable[Any]
    ) -> None:
        self._policy, self._view, self._handler, self._arguments = policy, view, handler, arguments
        self._store = policy.once._store
        self._snapshot: Snapshot | None = None
        self._answer: Answer | None = None
        self._response: Any = None

    def respond(self) -> Any:
        wrapper = connections[self._policy.alias]
        self._atomic_request = application_blocks(wrapper) > 0
        try:
            with outside_atomic_request(wrapper) if self._atomic_request else nullcontext():
                response = self._exchange_once()
        except OncewardError as error:
            if error.status == 500:
                log.error("%s", error)
                got_request_exception.send(sender=None, request=self._view.http_request)
            response = to_response(problem_answer(error))
        return self._view.deliver(response)

    def _exchange_once(self) -> Any:
        policy, view = self._policy, self._view
        route, request = policy.route, view.http_request
        key = route.key(split_joined(request.META.get(KEY_VARIABLE)))
        scope = "" if key is None else policy.scope_of(view.request)
        claim = None if key is None else claim_for(policy, request, scope, key)
        if view.refusal and not policy.once.look_up(scope=scope, operation=route.operation, key=key):
            raise view.refusal
        self._keyed = claim is not None
        self._exchange = open_exchange(self._store, SYNC, route, scope, claim)
        answer = run_sync(self._exchange.run(self._attempt, self._may_replay))
        return self._response if answer is self._answer else to_response(answer)

    async def _may_replay(self) -> Any:
        if hook := self._policy.route.authorize_replay:
            return await SYNC.call(hook, self._view.request)
        self._view.check_replay()
        return True

    async def _attempt(self) -> Answer:
        view = self._view
        if self._snapshot is None:
            holders = (view.http_request, view.request, view.view)
            self._snapshot = Snapshot(view.http_request, holders, self._arguments)
        else:
            self._snapshot.restore()
            view.prepare_rerun()
        transaction = self._exchange.holder.transaction
        response = await self._inside(transaction) if transaction else self._on_its_own()
        if response.streaming and self._keyed:
            for close in response._resource_closers:  # response.close() would end the request
                close()
            raise stream_refused()
        self._response, self._answer = response, to_answer(response)
        return self._answer

    def _run_handler(self) -> Any:
        if self._view.refusal:
            raise self._view.refusal
        response = self._handler()
        if not isinstance(response, HttpResponseBase):
            raise SetupError(f"A protected view must return a response, not {type(response).__name__}.")
        return response

    def _answer_error(self, error: Exception) -> Any:
        if not isinstance(error, OncewardError):
            return self._view.finish(self._view.answer_error(error))
        if error.status >= 500:
            raise error
        return to_response(problem_answer(error))

    def _on_its_own(self) -> Any:
        """Unless effects="database", the view's commits are real. Steps cannot run in a transaction."""
        holder = self._exchange.holder
        if self._view.refusal and isinstance(holder, RouteLease):
            holder.attempted = False
        is_atomic = self._atomic_request and self._policy.route.effects == "external"
        try:
            with atomic(self._policy.alias) if is_atomic else nullcontext():
                response = self._run_handler()
        except Exception as error:
            # DRF marks the request's transaction for rollback, if it finds one.
            with atomic(self._policy.alias) if self._atomic_request else nullcontext():
                return self._answer_error(error)
        return self._view.finish(response)

    async def _inside(self, transaction: Transaction) -> Any:
        link = transaction.link
        assert isinstance(link, DjangoLink)
        await transaction.savepoint()
        link.other_databases = self._policy.other_databases
        link.in_view, link.mimics_autocommit = True, not self._atomic_request
        try:
            response = await self._keep_or_undo(transaction, link)
        finally:
            link.in_view = link.mimics_autocommit = False
        if link.refusal:
            raise link.refusal
        if response.status_code == 412 and _has_durable_write(link):
            raise _durability_broken()
        transaction.kept = link.may_have_written(server_knows=transaction.store.dialect.sees_writes)
        return response

    async def _keep_or_undo(self, transaction: Transaction, link: DjangoLink) -> Any:
        """As under ATOMIC_REQUESTS, a response keeps the view's writes and a raised error does not."""
        try:
            with (
                nullcontext() if link.connection.atomic_blocks else sharing_base_savepoint(link),
                as_in_autocommit(link) if link.mimics_autocommit else nullcontext(),
            ):
                response = self._run_handler()
            if link.failed() and not transaction.fault:
                await link.recover()
            return self._view.finish(response)
        except Exception as error:
            if transaction.fault or link.broken() or self._store.classify(error) in _ATTEMPT_FAULTS:
                raise
            durable = _has_durable_write(link)
            await link.undo()
            response = self._answer_error(error)
            if durable and response.status_code < 500:
                raise _durability_broken() from error
            if link.failed():  # DRF marks an atomic request for rollback
                await link.undo()
            return response


def _has_durable_write(link: DjangoLink) -> bool:
    return any(write.durable and write.certain for write in link.writes())


def _durability_broken() -> SetupError:
    return SetupError(
        "The view wrote in atomic(durable=True) and then refused the request, which rolled that write back. "
        "Return the refusal as a response to keep the write."
    )
