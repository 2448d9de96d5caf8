"""PostgreSQL. A key is held with an advisory lock that ends with its transaction."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

from msgspec.structs import astuple

from onceward.core.errors import OutcomeUnknown
from onceward.core.ports import Fault, Link, Mode, Params, Rows
from onceward.core.records import BUSY, Claim, Record
from onceward.db.statements import SqlDialect, pyformat, record_params

_FAULTS = {
    "40001": Fault.CONFLICT,
    "40P01": Fault.CONFLICT,
    "40003": Fault.LOST,  # the outcome is unknown
    "55P03": Fault.CONTENDED,
    "23505": Fault.DUPLICATE,
    "25P01": Fault.FORBIDDEN,
    "25P02": Fault.ABORTED,
    "25P03": Fault.LOST,  # claim_timeout
    "25P04": Fault.LOST,
    "25006": Fault.LOST,  # this server is a standby now
    "42P01": Fault.NO_SCHEMA,
    "42883": Fault.NO_SCHEMA,
    "53300": Fault.LOST,
}
_LOST_CLASSES = ("08", "57P", "58")
_RESET = "connection socket closed"  # psycopg raises this, and goes on calling the connection open
_STANDBY_WAIT = "SyncRepWaitForLSN"  # a function in the server


class Postgres(SqlDialect):
    name = "postgres"
    sees_writes = True
    # GSSENCRequest, which a server neither logs nor holds against us.
    ping = bytes.fromhex("0000000804d21630")
    folders: ClassVar[tuple[str, ...]] = ("common", "postgres")
    macros: ClassVar[Mapping[str, str]] = {
        "now_ms": "CAST(date_part('epoch', statement_timestamp()) * 1000 AS bigint)",
        "for_update": "FOR UPDATE",
        "skip_locked": "FOR UPDATE SKIP LOCKED",
    }

    def __init__(self) -> None:
        self._sql = self.queries("records")

    def classify(self, error: BaseException) -> Fault | None:
        code = sqlstate(error)
        if not code:
            return Fault.LOST if str(error) == _RESET else None
        return _FAULTS.get(code) or (Fault.LOST if code.startswith(_LOST_CLASSES) else Fault.REJECTED)

    async def claim(self, link: Link, mode: Mode | None, claims: Sequence[Claim]) -> list[Record | None]:
        params: dict[str, Any] = {
            "claim_timeout_ms": mode and mode.claim_timeout_ms,
            "lock_timeout_ms": mode and mode.lock_timeout_ms,
        }
        if len(claims) == 1:
            sql = self._sql["claim_one"]
            params["scope"], params["operation"], params["key"] = claims[0].identity
        elif claims:
            sql = self._sql["claim_many"]
            params["scopes"], params["operations"], params["keys"], *_ = _columns(claims).values()
        else:
            sql = self._sql["claim_none"]
        if mode and mode.expects_record and link.autocommits:
            found = _found(await link.fetch(sql, {**params, "claim_timeout_ms": None}), claims)
            if None not in found:
                return found
        # Most keys are new, and the server can say so for much less than it takes to return records.
        hold = link.can_hold and len(claims) < 2 and self._sql["hold_one" if claims else "hold_none"]
        if mode is None or (mode.alone and await self._begin_alone(link, mode)):
            held = hold and await link.hold(hold, params)
        elif hold:
            held = await link.begin_and_hold(mode, hold, params)
        else:
            return _found(await link.begin_and_claim(mode, sql, params), claims)
        return [None] * len(claims) if held else _found(await link.fetch(sql, params), claims)

    async def _begin_alone(self, link: Link, mode: Mode) -> bool:
        """Neither statement takes a snapshot, so the transaction will see all that it waited for."""
        await link.begin(mode)
        try:
            await link.execute(self._sql["run_alone_timeout"])
            await link.execute(self._sql["run_alone"])
        except Exception as error:
            if Fault.CONTENDED not in (self.classify(error), self.classify(error.__cause__ or error)):
                raise
            await link.rollback()
            return False
        return True

    async def record(self, link: Link, results: Sequence[tuple[Claim, bytes]]) -> bool:
        if len(results) == 1:
            await link.execute_before_commit(self._sql["record_one"], record_params(*results[0]))
        elif not results:
            await link.execute_before_commit(self._sql["record_none"], {})
        else:
            claims, stored = zip(*results, strict=True)
            columns = {**_columns(claims), "result": list(stored)}
            await link.execute_before_commit(self._sql["record_many"], columns)
        return True  # each statement fails outside the transaction that made the claim

    async def purge(self, link: Link, most: int) -> int:
        await link.fetch(self._sql["purge_settings"], {})
        return await link.execute(self._sql["purge"], {"most": most})

    async def prepare_migration(self, link: Link) -> bool:
        sql = self.queries("migrations")
        await link.fetch(sql["lock"], {})
        return bool((await link.fetch(sql["exists"], {}))[0][0])

    async def confirm(self, link: Link) -> None:
        await link.begin(Mode("read-committed"))
        await link.fetch(self._sql["await_standby"], {})
        await link.commit()

    async def wrote(self, link: Link) -> bool:
        return bool(await link.fetch(self._sql["wrote"], {}))


def sqlstate(error: BaseException) -> str:
    """The server's code, as any driver reports it. Empty if the server did not raise `error`."""
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    return code if isinstance(code, str) else ""


def _columns(claims: Sequence[Claim]) -> dict[str, list[Any]]:
    return dict(zip(Claim.__struct_fields__, map(list, zip(*map(astuple, claims), strict=True)), strict=True))


def _found(rows: Rows, claims: Sequence[Claim]) -> list[Record | None]:
    found: list[Record | None] = [None] * len(claims)
    for position, state, fingerprint, result, *rest in rows:
        found[position] = (
            Record(state, bytes(fingerprint), result and bytes(result), *rest) if state else BUSY
        )
    return found


@cache
def begin_statement(isolation: str | None) -> str:
    return f"BEGIN ISOLATION LEVEL {isolation.replace('-', ' ').upper()}" if isolation else "BEGIN"


def inline(sql: str, params: Params) -> str:
    """`sql` with its parameters written in, to share a round trip. Not for a body: servers log SQL."""
    return pyformat(sql) % {name: _literal(value) for name, value in params.items()}


def _literal(value: Any) -> str:
    if isinstance(value, str):
        # An E string reads the same whatever standard_conforming_strings is.
        return "E'" + value.replace("\\", "\\\\").replace("'", "''") + "'"
    if isinstance(value, list):
        return f"ARRAY[{','.join(map(_literal, value))}]"
    return "NULL" if value is None else f"{value:d}"


def check_replicated(warning_sources: Sequence[str | None]) -> None:
    """A COMMIT whose wait for the standby is cancelled succeeds, with only a warning."""
    if _STANDBY_WAIT in warning_sources:
        raise OutcomeUnknown("The commit did not wait for the synchronous standby.")


def check_replicated_by_text(notices: Sequence[str]) -> None:
    """psycopg2 keeps only a notice's text, in the server's language, so any warning has to count."""
    if any(not notice.startswith(("NOTICE:", "INFO:", "LOG:", "DEBUG:")) for notice in notices):
        check_replicated([_STANDBY_WAIT])
