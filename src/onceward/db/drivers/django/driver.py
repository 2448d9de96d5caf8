"""Django's own connections: one for each thread, which the ORM inside protected work uses too."""

import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from django.db import Error, connections

from onceward.core.errors import SetupError
from onceward.core.ports import Driver, Link
from onceward.core.settings import Settings
from onceward.core.store import Store
from onceward.core.transaction import Host, Transaction
from onceward.db.dialects import dialect_named
from onceward.db.drivers.django.links import DjangoLink, GuestLink, TestCaseLink
from onceward.db.drivers.errors import cannot_connect

_THREADS = 1024  # each has a connection of its own, so the server that started them has set the real bound


class DjangoDriver(Driver, Host):
    store: Store

    def __init__(self, alias: str, settings: Settings, other_databases: Collection[str] = ()) -> None:
        wrapper = connections[alias]
        if not wrapper.settings_dict["AUTOCOMMIT"]:
            raise SetupError(f"Onceward needs AUTOCOMMIT, which DATABASES[{alias!r}] turns off.")
        self.dialect = dialect_named(wrapper.vendor, settings)
        self.source = self
        self.writers, self.readers = (1, _THREADS) if wrapper.vendor == "sqlite" else (_THREADS, None)
        self._alias, self._other_databases = alias, other_databases
        self._thread = threading.local()

    async def connect(self, *, read_only: bool = False) -> Link:
        wrapper: Any = connections[self._alias]
        try:
            wrapper.close_if_health_check_failed()
            wrapper.ensure_connection()
        except Error as error:
            raise cannot_connect() from error
        if wrapper.in_atomic_block and not application_blocks(wrapper):
            return TestCaseLink(wrapper, self._other_databases)
        if not wrapper.autocommit:
            raise SetupError("This cannot run inside a transaction. Call it before or after.")
        if threading.current_thread().name.startswith("onceward") and not vars(self._thread):
            self._thread.closer = _Closer(wrapper)
        return DjangoLink(wrapper, self._other_databases)

    def open_transaction(self) -> Transaction | None:
        wrapper = connections[self._alias]
        if not application_blocks(wrapper):
            return None
        link = GuestLink(wrapper, self._other_databases)
        transaction = Transaction(self.store, link, link.new_hooks())
        transaction.touch()
        return transaction


class _Closer:
    """Django closes connections when a request ends. This does so when one of Onceward's threads does."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def __del__(self) -> None:
        with suppress(Error):
            self._wrapper.close()


def application_blocks(wrapper: Any) -> int:
    """How many transactions and savepoints are open, apart from `TestCase`'s."""
    if not wrapper.in_atomic_block:
        return 0
    return sum(not block._from_testcase for block in wrapper.atomic_blocks) if wrapper.atomic_blocks else 1
