"""For applications on SQLAlchemy: preconditions on versioned rows, second engines, and test connections."""

import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, overload

from sqlalchemy import Connection, Engine, inspect
from sqlalchemy.exc import InvalidRequestError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession
from sqlalchemy.orm import InstanceState, Mapper, Session, scoped_session

from onceward.api import AsyncOnceward, Onceward
from onceward.core.errors import PreconditionFailed, SetupError
from onceward.core.store import Store
from onceward.core.tokens import Preconditions
from onceward.db.drivers.sqlalchemy.borrowed import BorrowingDriver
from onceward.db.drivers.sqlalchemy.guards import OTHER_DATABASES

__all__ = ["RowPreconditions", "next_version", "other_databases", "use_connection"]

_SyncSession = Session | scoped_session[Any]


def next_version(version: int | None) -> int:
    """A `version_id_generator` that starts at random, so that a row made again revives no token."""
    return 1 + (secrets.randbelow(1 << 30) if version is None else version)


class RowPreconditions:
    """Tokens and ETags for one caller, over ORM objects whose classes have a `version_id_col`.

    A check locks the rows and reads them afresh. If it passes, each version rises with the next flush.
    With an `AsyncSession`, await it.
    """

    def __init__(self, preconditions: Preconditions, *, scope: Any) -> None:
        self._preconditions, self._scope = preconditions, scope

    def token(self, rows: Iterable[object], *, purpose: str) -> str:
        versions = {name: _version(state) for name, state in _named(rows).items()}
        return self._preconditions.token(versions, scope=self._scope, purpose=purpose)

    def etag(self, row: object) -> str:
        ((name, state),) = _named([row]).items()
        return self._preconditions.etag(name, _version(state), scope=self._scope)

    @overload
    def check_token(
        self, session: _SyncSession, token: str | None, rows: Iterable[object], *, purpose: str
    ) -> None: ...

    @overload
    def check_token(
        self, session: AsyncSession, token: str | None, rows: Iterable[object], *, purpose: str
    ) -> Awaitable[None]: ...

    def check_token(self, session: Any, token: str | None, rows: Iterable[object], *, purpose: str) -> Any:
        def check(versions: dict[str, Any]) -> None:
            if None in versions.values():
                raise PreconditionFailed("A resource that the token covers no longer exists.")
            self._preconditions.check_token(token, versions, scope=self._scope, purpose=purpose)

        return _checked(session, _named(rows), check)

    @overload
    def check_etag(
        self, session: _SyncSession, if_match: str | None, row: object, *, required: bool = True
    ) -> None: ...

    @overload
    def check_etag(
        self, session: AsyncSession, if_match: str | None, row: object, *, required: bool = True
    ) -> Awaitable[None]: ...

    def check_etag(self, session: Any, if_match: str | None, row: object, *, required: bool = True) -> Any:
        """`row` is None when the resource does not exist."""

        def check(versions: dict[str, Any]) -> None:
            name, version = next(iter(versions.items()), ("", None))
            self._preconditions.check_etag(if_match, name, version, scope=self._scope, required=required)

        return _checked(session, _named([] if row is None else [row]), check)


def _named(rows: Iterable[object]) -> dict[str, InstanceState[Any]]:
    named = {}
    for row in rows:
        state = inspect(row, raiseerr=False)
        if not isinstance(state, InstanceState) or state.identity is None:
            raise SetupError(
                f"A precondition needs a stored ORM object; got a {type(row).__name__} that is not."
            )
        mapper = state.mapper.base_mapper
        if mapper.version_id_col is None or not state.mapper.version_id_generator:
            raise SetupError(
                f"{type(row).__name__} needs a version_id_col whose values SQLAlchemy generates."
            )
        if _could_start_again(state):
            raise SetupError(
                f"A deleted {type(row).__name__} could be made again with its id and version, which would "
                'revive its tokens. Add "version_id_generator": onceward.sqlalchemy.next_version to its '
                "__mapper_args__."
            )
        if state.modified and state.session and state.session.is_modified(row):
            raise SetupError(
                "This row has unsent changes. Check before changing it, and flush before a token."
            )
        named[repr([str(mapper.local_table), *map(str, state.identity)])] = state
    return named


def _could_start_again(state: InstanceState[Any]) -> bool:
    """SQLAlchemy's own generator starts at 1, which is safe only with ids that are never given twice."""
    mapper = state.mapper.base_mapper
    if getattr(mapper.version_id_generator, "__module__", None) != Mapper.__module__:
        return False
    if any(key.default is not None or key.server_default is not None for key in mapper.primary_key):
        return False
    table: Any = mapper.local_table
    if table.autoincrement_column is None:
        return True
    on_sqlite = state.session is not None and state.session.get_bind(mapper).dialect.name == "sqlite"
    return on_sqlite and not table.dialect_options["sqlite"]["autoincrement"]


def _version_key(state: InstanceState[Any]) -> str:
    column: Any = state.mapper.version_id_col
    return state.mapper.get_property_by_column(column).key


def _version(state: InstanceState[Any]) -> Any:
    return getattr(state.obj(), _version_key(state))


def _locked_version(session: Session, state: InstanceState[Any]) -> Any:
    """None if the row is gone."""
    if state.obj() not in session:
        raise SetupError("Check a precondition with the session that loaded its rows.")
    try:
        session.refresh(state.obj(), with_for_update={"of": state.mapper.class_})
    except InvalidRequestError as error:
        if "Could not refresh" not in str(error):
            raise
        return None
    return _version(state)


def _checked(
    session: Any, named: dict[str, InstanceState[Any]], check: Callable[[dict[str, Any]], None]
) -> Any:
    rows = {name: state.obj() for name, state in named.items()}  # a session holds them only weakly

    def lock_and_check(session: Session) -> None:
        # One order for everyone, so that they cannot deadlock.
        versions = {name: _locked_version(session, named[name]) for name in sorted(named)}
        check(versions)
        for name, state in named.items():
            if versions[name] is not None:
                generator: Any = state.mapper.version_id_generator
                setattr(rows[name], _version_key(state), generator(versions[name]))

    return session.run_sync(lock_and_check) if hasattr(session, "run_sync") else lock_and_check(session)


@contextmanager
def other_databases(*engines: Engine | AsyncEngine) -> Iterator[None]:
    """Let protected work commit on these engines. What it commits there may be repeated by a retry."""
    outside = OTHER_DATABASES.set((*OTHER_DATABASES.get(), *engines))
    try:
        yield
    finally:
        OTHER_DATABASES.reset(outside)


@contextmanager
def use_connection(
    once: Onceward | AsyncOnceward, connection: Connection | AsyncConnection
) -> Iterator[None]:
    """For tests: keys and protected work stay inside `connection`'s transaction, and roll back with it."""
    sync = connection if isinstance(connection, Connection) else connection.sync_connection
    if sync is None or not sync.in_transaction():
        raise SetupError("use_connection() needs a connection on which begin() has been called.")
    if isinstance(once, Onceward) == sync.dialect.is_async:
        raise SetupError("Onceward takes a Connection, and AsyncOnceward an AsyncConnection.")
    store = once._store
    before = dict(vars(store))
    Store.__init__(
        store, BorrowingDriver(connection.engine, sync, store.settings), store.settings, store.runner
    )
    # These would set timeouts that last as long as the test's transaction.
    store.mode = store.handler_mode = store.mode._replace(claim_timeout_ms=2**31 - 1)
    vars(store)["purge_due"] = lambda recorded: False
    try:
        yield
    finally:
        vars(store).clear()
        vars(store).update(before)
