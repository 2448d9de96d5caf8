"""Watches the statements that protected work sends through Django, on every connection.

It refuses those that would commit apart from the key, and notes errors that the work may go on to swallow.
"""

from collections.abc import Callable
from typing import Any

from django.db import DataError, Error, IntegrityError, OperationalError

from onceward.core.errors import SetupError
from onceward.core.ports import Fault
from onceward.core.runner import run_sync
from onceward.core.transaction import CURRENT, Phase, Transaction, ended_early
from onceward.db.drivers.django.links import DjangoLink
from onceward.db.drivers.django.statements import Kind, kind_of, locks_rows, verb_of
from onceward.db.mysql import commits_implicitly

HOLDS_LOCKS = "_onceward_holds_locks"  # a mark on an atomic block


def guard_connection(connection: Any, **signal: object) -> None:
    if _guard not in connection.execute_wrappers:
        # First, because Django's execute_wrapper() removes the last.
        connection.execute_wrappers.insert(0, _guard)


def _guard(execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: dict[str, Any]) -> Any:
    transaction, wrapper = CURRENT.get(), context["connection"]
    link = getattr(transaction, "link", None)
    if transaction is None or transaction.phase is Phase.ANSWERED or not isinstance(link, DjangoLink):
        # Locks in an inner block are that block's own business, as with update_or_create.
        if len(wrapper.atomic_blocks) == 1 and locks_rows(sql):
            setattr(wrapper.atomic_blocks[0], HOLDS_LOCKS, True)
        return execute(sql, params, many, context)
    text = sql.as_string(wrapper.connection) if hasattr(sql, "as_string") else str(sql)  # psycopg.sql
    kind = kind_of(text)
    if wrapper is not link.connection:
        if kind is Kind.WRITE and wrapper.alias not in link.other_databases:
            link.refusal = _apart(wrapper.alias, link.connection.alias)
            raise link.refusal
        return execute(sql, params, many, context)
    ends = kind is Kind.CONTROL or (wrapper.vendor == "mysql" and commits_implicitly(text))
    _require_usable(transaction, link, ends)
    # Unprotected, the view could catch an error here and carry on.
    in_autocommit = link.mimics_autocommit and link.outside_blocks() and not transaction.blocks
    # atomic() has already left its block when it rolls back to its savepoint.
    if in_autocommit and link.failed() and verb_of(text) != "ROLLBACK":
        run_sync(link.recover())
    link.forgivable = False
    stands_alone = in_autocommit and kind is Kind.WRITE
    if stands_alone:
        link.mark_statement()
    elif link.marked and verb_of(text) in ("SAVEPOINT", "RELEASE", "ROLLBACK"):
        link.marked = False
    try:
        result = execute(sql, params, many, context)
    except Error as error:
        transaction.note(error)
        if stands_alone and isinstance(error, IntegrityError | DataError):
            link.undo_statement()
        raise
    # SQLite counts no rows for a statement with RETURNING until they are fetched.
    cursor = context["cursor"].cursor
    if kind is not Kind.READ and (cursor.rowcount or cursor.description):
        link.note_write(certain=kind is Kind.WRITE)
    return result


def _require_usable(transaction: Transaction, link: DjangoLink, ends: bool) -> None:
    transaction.require_open()
    # The server may have ended the transaction, and the next statement would then commit by itself.
    over = not link.in_transaction()
    if (over and link.broken()) or transaction.fault is Fault.CONFLICT:
        raise OperationalError("The transaction was lost, or conflicted with another.")
    if ends or over:
        link.refusal = ended_early()
        raise link.refusal


def _apart(alias: str, own: str) -> SetupError:
    if alias == own:
        return SetupError(
            "Protected code wrote from another thread, whose connection would commit apart from the "
            "idempotency key. Write from the view's own thread; sync_to_async does so by default."
        )
    return SetupError(
        f"Protected code wrote to the database {alias!r}, which would commit apart from the idempotency key "
        f"in {own!r}. If a repeat of that write is harmless, allow it with other_databases=[{alias!r}]."
    )
