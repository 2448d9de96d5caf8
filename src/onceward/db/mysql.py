"""MySQL and MariaDB. A key is held with a named lock, which ends with the session at the latest.

A row inserted as the claim would make copies wait and deadlock, and an implicit commit would leave it behind.
The named lock belongs to the session, so the key is looked up in a short transaction before the work's own.
That leaves the work no gap lock, and no snapshot older than the one that it would take unprotected.

The server can end a transaction unasked: a deadlock rolls it back, and DDL commits it. Both drop its
savepoints, so one that is still there before the record is written proves that the effect is too.
"""

import hashlib
import math
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import ClassVar

from msgspec.structs import asdict

from onceward.core.errors import ResultNotStorable, SetupError, Unavailable
from onceward.core.ports import Fault, Link, Mode
from onceward.core.records import BUSY, Claim, Identity, Record
from onceward.core.store import causes
from onceward.db.statements import STATEMENT_BYTES, SqlDialect, chunks, record_params, repeated

_FAULTS = {
    1020: Fault.CONFLICT,  # MariaDB's innodb_snapshot_isolation
    1213: Fault.CONFLICT,
    3101: Fault.CONFLICT,  # Group Replication refused the commit
    1205: Fault.CONTENDED,
    3572: Fault.CONTENDED,
    1062: Fault.DUPLICATE,
    1146: Fault.NO_SCHEMA,
    1305: Fault.FORBIDDEN,  # only of a savepoint
    **dict.fromkeys((1040, 1047, 1053, 1152, 1158, 1159, 1160, 1161, 1927, 4031), Fault.LOST),
    **dict.fromkeys((1180, 3100), Fault.LOST),  # the commit failed part of the way through
    **dict.fromkeys((1290, 1836), Fault.LOST),  # this server is a replica now
}
_CLIENT_ERRORS = range(2000, 3000)
_DRIVERS = {"pymysql", "MySQLdb", "asyncmy", "mysql", "mariadb"}

_COMMITTING = re.compile(
    r"""(?: \s | /\*M?!\d* | \*/ | /\*.*?\*/ | (?:--|\#)[^\n]*\n )*+  # the server runs a /*! comment */
    (?: (?:CREATE|DROP) \b (?! \s+ (?:OR\s+REPLACE\s+)? TEMPORARY \b | \s+ PREPARE \b )
      | ALTER | RENAME | TRUNCATE | GRANT | REVOKE | FLUSH | OPTIMIZE | REPAIR | COMMIT
      | (?:LOCK|CHECK|ANALYZE) \s+ (?:LOCAL\s+|NO_WRITE_TO_BINLOG\s+)? TABLES?
      | START \s+ TRANSACTION | BEGIN (?! \s+ NOT \b )
      | SET \b .*? (?<![^@]@) \b autocommit \s*:?=\s*['"]? (?:1|ON|TRUE|DEFAULT)
    ) \b""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)

_ROW_OVERHEAD_BYTES = 6000
_LONGEST_TIMEOUT_S = 2_147_483


class MySql(SqlDialect):
    name = "mysql"
    folders: ClassVar[tuple[str, ...]] = ("common", "mysql")
    macros: ClassVar[Mapping[str, str]] = {
        # UNIX_TIMESTAMP(NOW(3)) is ambiguous when the session's zone leaves summer time.
        "now_ms": "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
        "for_update": "FOR UPDATE",
        "skip_locked": "FOR UPDATE SKIP LOCKED",
    }

    def __init__(self) -> None:
        self._sql = self.queries("records")

    def classify(self, error: BaseException) -> Fault | None:
        kind = type(error)
        if kind.__module__.partition(".")[0] not in _DRIVERS:
            return None
        code = getattr(error, "errno", None) or next(iter(error.args), None)
        if not isinstance(code, int) or code <= 0:
            return Fault.LOST if kind.__name__ == "InterfaceError" else None
        if code == 1305 and "onceward_" not in str(error):
            return Fault.REJECTED
        return _FAULTS.get(code) or (Fault.LOST if code in _CLIENT_ERRORS else Fault.REJECTED)

    async def claim(self, link: Link, mode: Mode | None, claims: Sequence[Claim]) -> list[Record | None]:
        if mode is not None:
            await link.begin(mode._replace(isolation="read-committed", savepoint=False) if claims else mode)
        await self._require_charset(link, "".join("".join(claim.identity) for claim in claims))
        await self._prepare_session(link, mode, claims)
        found = await self._look_up(link, mode, claims) if claims else []
        if mode is not None:
            await link.execute(self._sql["mark"])
        return found

    async def _require_charset(self, link: Link, text: str) -> None:
        """A character that the connection cannot carry may become "?", and so make two keys one."""
        if text.isascii():
            return
        fit = ("utf8mb4",) if max(text) > "\uffff" else ("utf8mb4", "utf8mb3", "utf8")
        for charset in (await link.fetch(self._sql["charsets"]))[0]:
            if charset not in fit:
                raise SetupError(f"The connection's {charset} could confuse two keys. Use charset=utf8mb4.")

    async def _prepare_session(self, link: Link, mode: Mode | None, claims: Sequence[Claim]) -> None:
        """Set the timeouts and try the locks in one statement, and leave the link one that undoes both."""
        setting, undoing, params = [], [], {}
        if mode is not None and mode.claim_timeout_ms:
            setting.append(self._sql["set_timeouts"].removeprefix("SET "))
            undoing.append(self._sql["restore_timeouts"].removeprefix("SET "))
            params["claim_timeout_s"] = _whole_seconds(mode.claim_timeout_ms)
            params["lock_timeout_s"] = _whole_seconds(mode.lock_timeout_ms)
        if claims:
            names = [_lock_name(claim.identity) for claim in claims]
            locks = ", ".join(f"GET_LOCK({name}, 0) <=> 1" for name in names)
            unlocks = ", ".join(f"RELEASE_LOCK({name}) <=> 1" for name in names)
            setting.append(f"@onceward_held = CONCAT({locks})")
            undoing.append(f"@onceward_held = CONCAT({unlocks}), @onceward_held = NULL")
        if setting:
            link.resets += (f"SET {', '.join(undoing)}",)
            await link.execute(f"SET {', '.join(setting)}", params)

    async def _look_up(self, link: Link, mode: Mode | None, claims: Sequence[Claim]) -> list[Record | None]:
        wanted, params = repeated(self._sql["identity"], " OR ", map(asdict, claims))
        rows = await link.fetch(f"{self._sql['session']} UNION ALL {self._sql['look_up']} {wanted}", params)
        held, isolation = next(map(_text, row[:2]) for row in rows if row[3] is None)
        stored = {tuple(map(_text, row[:3])): row[3:] for row in rows if row[3] is not None}
        found: list[Record | None] = []
        deleted = False
        for claim, mine in zip(claims, held, strict=True):
            row = stored.get(claim.identity)
            if row and not row[-1]:
                state, fingerprint, result, completed_at_ms, expires_at_ms, _ = row
                fingerprint, result = bytes(fingerprint), result and bytes(result)
                found.append(Record(_text(state), fingerprint, result, completed_at_ms, expires_at_ms))  # type: ignore[arg-type]
                continue
            found.append(None if mine == "1" else BUSY)
            if row and mine == "1":
                await link.execute(self._sql["delete_expired"], asdict(claim))
                deleted = True
        if mode is not None and (mode.isolation or isolation.lower()) != "read-committed":
            await (link.commit() if deleted else link.rollback())
            await link.begin(mode._replace(savepoint=False))
        return found

    async def ended(self, link: Link) -> bool:
        try:
            await link.execute(self._sql["check_mark"])
        except Exception as error:
            if Fault.FORBIDDEN not in map(self.classify, causes(error)):
                raise
            return True
        return False

    async def record(self, link: Link, results: Sequence[tuple[Claim, bytes]]) -> bool:
        for chunk in chunks(results, lambda each: len(each[1]), _ROW_OVERHEAD_BYTES // 2):
            if len(chunk[0][1]) > 2 * STATEMENT_BYTES:
                await self._require_room(link, len(chunk[0][1]))
            rows, params = repeated(self._sql["record_row"], ", ", (record_params(*each) for each in chunk))
            await link.execute(f"{self._sql['record']} {rows}", params)
        return True

    async def _require_room(self, link: Link, result_bytes: int) -> None:
        """The server would drop the connection, which looks like a fault that a retry could get past."""
        ((most,),) = await link.fetch(self._sql["packet_bytes"])
        if (needed := 2 * result_bytes + _ROW_OVERHEAD_BYTES) > most:
            raise ResultNotStorable(
                "The answer is too large for this server, so the work was rolled back. "
                f"Return less, or raise max_allowed_packet to {needed}."
            )

    async def purge(self, link: Link, most: int) -> int:
        return await link.execute(self._sql["purge"], {"most": most})

    async def prepare_migration(self, link: Link) -> bool:
        sql = self.queries("migrations")
        ((locked, version),) = await link.fetch(sql["lock"])
        _require_version(version)
        if not locked:
            raise Unavailable("Another process has been migrating for two minutes. Try again.")
        return bool((await link.fetch(sql["exists"]))[0][0])

    async def seed(self, link: Link) -> None:
        if not await link.fetch(self.queries("migrations")["any_secret"]):
            await link.execute(
                self.queries("secrets")["add"], {"secret": secrets.token_hex(32), "after_ms": 0}
            )

    async def finish_migration(self, link: Link) -> None:
        if not link.broken():
            await link.execute(self.queries("migrations")["unlock"])


def _lock_name(identity: Identity) -> str:
    """As SQL. Names are shared by all of a server's databases, and hold at most 64 characters."""
    digest = hashlib.sha256("\n".join(identity).encode()).hexdigest()[:32]
    return f"SHA2(CONCAT(DATABASE(), ' {digest}'), 256)"


def _whole_seconds(milliseconds: int) -> int:
    return min(max(math.ceil(milliseconds / 1000), 1), _LONGEST_TIMEOUT_S)


def _text(value: bytes) -> str:
    return bytes(value).decode()


def _require_version(version: str) -> None:
    least = (10, 6) if "mariadb" in version.lower() else (8, 0, 17)
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < least:
        raise SetupError(f"Onceward needs MySQL 8.0.17 or MariaDB 10.6, or later. This server is {version}.")


def commits_implicitly(sql: str) -> bool:
    """Whether the server would commit the open transaction on meeting `sql`. Drivers refuse to send it."""
    return _COMMITTING.match(sql) is not None
