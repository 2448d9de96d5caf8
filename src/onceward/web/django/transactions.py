"""Who owns the transaction while a view runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import Error

from onceward.core.errors import SetupError
from onceward.core.ports import BASE_SAVEPOINT
from onceward.core.runner import run_sync
from onceward.db.drivers.django.driver import application_blocks
from onceward.db.drivers.django.guard import HOLDS_LOCKS
from onceward.db.drivers.django.links import DjangoLink


@contextmanager
def outside_atomic_request(wrapper: Any) -> Iterator[None]:
    """Ends the transaction of ATOMIC_REQUESTS, and afterwards gives Django an empty one to end.

    That transaction would commit after the view has returned: too late to retry a conflict, or to say that
    the outcome is unknown. It began before authentication, so it may also predate the key's record.
    """
    blocks = wrapper.atomic_blocks
    if not (blocks and application_blocks(wrapper) == 1 and wrapper.settings_dict["ATOMIC_REQUESTS"]):
        raise inside_transaction()
    block = blocks[-1]
    if hasattr(block, HOLDS_LOCKS):
        raise SetupError(
            "Code above @idempotent locked rows, and the view would run without those locks. "
            "Call select_for_update() below @idempotent, or inside the view."
        )
    if len(blocks) > 1:  # under TestCase, where it is a savepoint and queries may be counted
        block._from_testcase = True
        try:
            yield
        except Exception:
            block.__exit__(None, None, None)  # a parked key would have committed
            block.__enter__()
            raise
        return
    try:
        block.__exit__(None, None, None)
        yield
    finally:
        _reopen(wrapper, block)


def _reopen(wrapper: Any, block: Any) -> None:
    # SQLite must not queue for the write lock again. It may forget its mode when it reconnects.
    mode = vars(wrapper).get("transaction_mode")
    try:
        wrapper.ensure_connection()
        if mode:
            wrapper.transaction_mode = None
        block.__enter__()
    except Error:
        # The answer stands although the database is gone. In this state Django's exit does nothing.
        wrapper.in_atomic_block = wrapper.closed_in_transaction = True
        wrapper.atomic_blocks.append(block)
    finally:
        if mode:
            wrapper.transaction_mode = mode


def inside_transaction() -> SetupError:
    return SetupError(
        "This view was called inside a transaction, which would commit after its answer was settled. "
        "Put transaction.atomic below @idempotent, or inside the view."
    )


class _Blocks(list[str | None]):
    """Stands for Django's `savepoint_ids`, to which `atomic()` adds None when it takes no savepoint."""

    def __init__(self, link: DjangoLink) -> None:
        super().__init__(link.connection.savepoint_ids)
        self._link = link

    def append(self, savepoint: str | None) -> None:
        link = self._link
        if savepoint is None and link.outside_blocks():
            link.forgive()
            # Unprotected, even atomic(savepoint=False) would be a transaction here, as bulk_create expects.
            if link.autocommits and not link.failed():
                savepoint = link.connection.savepoint()
        super().append(savepoint)


@contextmanager
def as_in_autocommit(link: DjangoLink) -> Iterator[None]:
    """Without ATOMIC_REQUESTS, a view may catch an IntegrityError and carry on with its earlier writes."""
    wrapper = link.connection
    blocks, set_rollback = wrapper.savepoint_ids, wrapper.set_rollback

    def set_rollback_for_good(rollback: bool) -> None:
        link.forgivable = False
        set_rollback(rollback)

    wrapper.savepoint_ids, wrapper.set_rollback = _Blocks(link), set_rollback_for_good
    try:
        yield
    finally:
        blocks[:] = wrapper.savepoint_ids
        wrapper.savepoint_ids = blocks
        del wrapper.set_rollback


@contextmanager
def sharing_base_savepoint(link: DjangoLink) -> Iterator[None]:
    """A view that opens with `atomic()` reuses the savepoint after the claim, and saves two round trips."""
    wrapper = link.connection
    take, release, create = wrapper.savepoint, wrapper._savepoint_commit, wrapper.create_cursor

    def create_cursor(name: str | None = None) -> Any:
        link.untouched = False  # not left to the guard, which sees neither callproc() nor copy()
        return create(name)

    def savepoint() -> Any:
        if link.untouched and not wrapper.savepoint_ids and not link.pending():
            link.untouched = False
            return BASE_SAVEPOINT
        return take()

    def release_savepoint(name: str) -> None:
        if name == BASE_SAVEPOINT and not link.failed():
            return
        if name == BASE_SAVEPOINT and link.mimics_autocommit:
            run_sync(link.undo())  # as the view's own COMMIT of a failed transaction would
        else:
            release(name)

    link.untouched = True
    wrapper.savepoint, wrapper._savepoint_commit = savepoint, release_savepoint
    wrapper.create_cursor = create_cursor
    try:
        yield
    finally:
        del wrapper.savepoint, wrapper._savepoint_commit, wrapper.create_cursor
