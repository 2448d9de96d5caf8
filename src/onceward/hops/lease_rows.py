"""The stored form of unfinished work, and each change that can be made to it in an open transaction."""

import secrets
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Literal, Self
from uuid import UUID

from msgspec.structs import asdict

from onceward.core.ports import Dialect, Link, Params, Rows
from onceward.core.records import Claim, Identity

Reason = Literal["unrepeatable", "key-expired", "keeps-failing", "steps-changed"]


def provider_key(nonce: str, step: str) -> str:
    """A stored format: a change would make operations that are under way repeat their calls."""
    return str(UUID(bytes=sha256(f"step {nonce} {step}".encode()).digest()[:16], version=4))


def journal_entry(step: str, result: bytes) -> bytes:
    """Names are printable and results are JSON, so neither holds a tab or a line end."""
    return b"%b\t%b\n" % (step.encode(), result)


def read_journal(journal: bytes) -> list[tuple[str, bytes]]:
    entries = (line.partition(b"\t") for line in journal.split(b"\n")[:-1])
    return [(step.decode(), result) for step, _, result in entries]


def error_name(error: BaseException) -> str:
    """Its message is not kept, because it may quote a credential or a body."""
    return type(error).__qualname__[:128]


@dataclass(slots=True)
class Lease:
    """One row. Times are the database's, and `now_ms` is when it was read."""

    claim: Claim
    nonce: str
    holder: str | None = None
    revision: int = 0
    due_at_ms: int | None = None
    completer_runs: int = 0
    payload: bytes | None = None
    journal: bytes = b""
    open_call: str | None = None
    repeat_until_ms: int = 0
    parked_reason: Reason | None = None
    last_error: str | None = None
    started_at_ms: int = 0
    now_ms: int = 0

    @classmethod
    def new(cls, claim: Claim, payload: bytes | None, open_call: str | None = None) -> Self:
        return cls(claim, secrets.token_hex(16), payload=payload, open_call=open_call)

    @property
    def due(self) -> bool:
        return self.due_at_ms is not None and self.due_at_ms <= self.now_ms

    @property
    def doubt(self) -> Reason | None:
        """Why the open call may not be repeated, if it may not."""
        if self.open_call is None or self.now_ms < self.repeat_until_ms:
            return None
        return "key-expired" if self.repeat_until_ms else "unrepeatable"

    def params(self, **more: Any) -> Params:
        return {
            **asdict(self.claim),
            "nonce": self.nonce,
            "holder": self.holder,
            "revision": self.revision,
            "completer_runs": self.completer_runs,
            "journal": self.journal,
            "open_call": self.open_call,
            "last_error": self.last_error,
            **more,
        }


class LeaseRows:
    """A change gives False, and changes nothing, if the row has been written since `lease` was read."""

    def __init__(self, dialect: Dialect, link: Link, *, nested: bool) -> None:
        self.sql, self.link = dialect.queries("leases"), link
        self._hint = None if nested else self.sql.get("prefer_index")  # it lasts as long as the transaction

    async def _prefer_index(self) -> None:
        hint, self._hint = self._hint, None
        if hint:
            await self.link.execute(hint)

    async def select(self, condition: str, params: Params) -> list[Lease]:
        await self._prefer_index()
        rows = await self.link.fetch(f"{self.sql['select']} {condition}", params)
        plain: Rows = [
            [bytes(value) if isinstance(value, memoryview) else value for value in row] for row in rows
        ]
        return [Lease(Claim(*row[:5]), *row[5:]) for row in plain]

    async def read(self, identity: Identity) -> Lease | None:
        scope, operation, key = identity
        found = await self.select(self.sql["is_one"], {"scope": scope, "operation": operation, "key": key})
        return found[0] if found else None

    async def add(self, lease: Lease, lease_ms: int) -> None:
        params = lease.params(payload=lease.payload, lease_ms=lease_ms)
        await self.link.execute(self.sql["add_record"], params)
        await self.link.execute(self.sql["add"], params)

    async def pin(self, claim: Claim) -> None:
        """A pending record without a lease, which only keeps other requests off the key."""
        await self.link.execute(self.sql["pin"], asdict(claim))

    async def unpin(self, claim: Claim) -> bool:
        await self._prefer_index()
        return await self.link.execute(self.sql["unpin"], asdict(claim)) > 0

    async def take(self, lease: Lease, lease_ms: int) -> bool:
        return await self._change("take", lease, lease_ms=lease_ms)

    async def write(self, lease: Lease, lease_ms: int, **changes: Any) -> bool:
        if await self._change("write", lease, lease_ms=lease_ms, **changes):
            return True
        if not await self._change("unpark", lease):
            return False
        await self._change("set_state", lease, state="pending")
        return await self._change("write", lease, lease_ms=lease_ms, **changes)

    async def put_down(self, lease: Lease, due_in_ms: int, reason: Reason | None) -> bool:
        due = None if reason else due_in_ms
        if not await self._change("put_down", lease, due_in_ms=due, parked_reason=reason):
            return False
        await self._change("set_state", lease, state="parked" if reason else "pending")
        return True

    async def let_go(self, lease: Lease) -> None:
        await self._change("let_go", lease)

    async def park(self, lease: Lease, reason: Reason) -> bool:
        parked = await self._change("park", lease, parked_reason=reason)
        return parked and await self._change("set_state", lease, state="parked")

    async def remove(self, lease: Lease) -> bool:
        """Frees the key, unless the same transaction goes on to record its result."""
        return await self._change("remove", lease) and await self._change("remove_record", lease)

    async def _change(self, name: str, lease: Lease, **more: Any) -> bool:
        await self._prefer_index()
        return await self.link.execute(self.sql[name], lease.params(**more)) > 0
