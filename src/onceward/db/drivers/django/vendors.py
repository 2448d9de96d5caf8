"""What differs between the drivers that lie under Django's connections."""

from abc import ABC, abstractmethod
from typing import Any

from onceward.core.ports import BASE_SAVEPOINT, Mode, Params, Rows
from onceward.core.runner import run_sync
from onceward.db.drivers.pooler import IS_DIRECT
from onceward.db.postgres import begin_statement, check_replicated, check_replicated_by_text
from onceward.db.statements import pyformat
lazy from onceward.db.drivers import psycopg_pipeline as pipeline

_IDLE, _IN_ERROR = 0, 3  # libpq's transaction statuses


class Vendor(ABC):
    pipelines = False

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._raw = wrapper, wrapper.connection

    @abstractmethod
    def begin(self, mode: Mode) -> None: ...

    def restore(self) -> None:  # noqa: B027
        """Undo what `begin` did to the connection."""

    def begin_and_hold(self, mode: Mode, sql: str, params: Params) -> bool:
        """Only if it `pipelines`. Takes the base savepoint too, if `mode` asks for it."""
        raise NotImplementedError

    def defer(self, sql: str, params: Params) -> bool:
        """True if the commit will run this statement first."""
        return False

    def run(self, sql: str, params: Params | None) -> tuple[Rows, int]:
        """The rows that it gave, and how many it changed."""
        with self._raw.cursor() as cursor:
            cursor.execute(sql if params is None else pyformat(sql), params)
            return cursor.fetchall() if cursor.description else [], max(cursor.rowcount, 0)

    def commit(self) -> None:
        self.run("COMMIT", None)

    def in_transaction(self) -> bool:
        return True

    def failed(self) -> bool:
        return False

    def broken(self) -> bool:
        return False

    def fileno(self) -> int | None:
        return int(self._raw.fileno())


class _Sqlite(Vendor):
    def begin(self, mode: Mode) -> None:
        # A deferred transaction that later writes can fail at once, however long the timeout.
        self.run("BEGIN" if mode.read_only else "BEGIN IMMEDIATE", None)

    def run(self, sql: str, params: Params | None) -> tuple[Rows, int]:
        cursor = self._raw.execute(sql, params or ())
        return cursor.fetchall(), max(cursor.rowcount, 0)

    def in_transaction(self) -> bool:
        return bool(self._raw.in_transaction)

    def fileno(self) -> int | None:
        return None


class _MySql(Vendor):
    _autocommit = True

    def begin(self, mode: Mode) -> None:
        # After a BEGIN, the statements that follow a rollback by the server would commit by themselves.
        if self._autocommit:
            self._autocommit = False
            self._raw.autocommit(False)
        level = mode.isolation and mode.isolation.replace("-", " ")
        if level and level != self._wrapper.isolation_level:
            self.run(f"SET TRANSACTION ISOLATION LEVEL {level.upper()}", None)

    def restore(self) -> None:
        if not self._autocommit:
            self._raw.autocommit(True)

    def broken(self) -> bool:
        return not self._raw.open

    def fileno(self) -> int | None:
        return int(getattr(self._raw, "_sock", self._raw).fileno())  # PyMySQL's, or mysqlclient's


class _Psycopg2(Vendor):
    def begin(self, mode: Mode) -> None:
        self.run(self._begin_statement(mode), None)

    def _begin_statement(self, mode: Mode) -> str:
        configured = "isolation_level" in self._wrapper.settings_dict["OPTIONS"]
        own = self._wrapper.isolation_level.name.replace("_", "-") if configured else None
        return begin_statement(mode.isolation or own)

    def commit(self) -> None:
        del self._raw.notices[:]
        super().commit()
        check_replicated_by_text(self._raw.notices)

    def _status(self) -> int:
        return int(self._raw.info.transaction_status)

    def in_transaction(self) -> bool:
        return self._status() != _IDLE

    def failed(self) -> bool:
        return self._status() == _IN_ERROR

    def broken(self) -> bool:
        return bool(self._raw.closed)


class Psycopg(_Psycopg2):
    _record: tuple[str, Params] | None = None  # to go with the commit

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        self._pipelined = False
        self.pipelines = wrapper.Database.capabilities.has_pipeline()

    def begin_and_hold(self, mode: Mode, sql: str, params: Params) -> bool:
        raw = self._raw
        self._pipelined = True
        if not pipeline.is_ready(raw):
            # Django turns prepared statements off in case of a pooler. Where there is none, these few are.
            direct = raw.execute(IS_DIRECT.format(raw.pgconn.backend_pid), prepare=False).rowcount
            pipeline.make_ready(raw, prepares=bool(direct))
        statements = [(self._begin_statement(mode), {}), (sql, params)]
        if mode.savepoint:
            statements.append((f"SAVEPOINT {BASE_SAVEPOINT}", {}))
        return not run_sync(pipeline.run(raw, statements))[1].ntuples

    def defer(self, sql: str, params: Params) -> bool:
        if self._pipelined:
            self._record = sql, params
        return self._record is not None

    def run(self, sql: str, params: Params | None) -> tuple[Rows, int]:
        # Django's cursors write parameters into the SQL, which servers log. This one sends them apart.
        cursor = self._wrapper.Database.Cursor(self._raw)
        if params is None:
            cursor.execute(sql, prepare=False)
        else:
            cursor.execute(pyformat(sql), params)
        return cursor.fetchall() if cursor.pgresult.ntuples else [], max(cursor.rowcount, 0)

    def commit(self) -> None:
        sources: list[str | None] = []
        record, self._record = self._record, None

        def listen(notice: Any) -> None:
            sources.append(notice.source_function)

        self._raw.add_notice_handler(listen)
        try:
            if record:
                run_sync(pipeline.run(self._raw, [record, ("COMMIT", {})]))
            else:
                self._raw.commit()
        finally:
            self._raw.remove_notice_handler(listen)
        check_replicated(sources)

    def _status(self) -> int:
        return int(self._raw.pgconn.transaction_status)


def vendor_for(wrapper: Any) -> Vendor:
    if wrapper.vendor == "postgresql":
        return Psycopg(wrapper) if wrapper.Database.__name__ == "psycopg" else _Psycopg2(wrapper)
    return _Sqlite(wrapper) if wrapper.vendor == "sqlite" else _MySql(wrapper)
