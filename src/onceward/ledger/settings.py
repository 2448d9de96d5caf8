"""What a running service is configured with."""

from dataclasses import dataclass, field
from typing import Literal

from onceward import AsyncOnceward
from onceward.ledger.database import connect

MAX_BODY_BYTES = 1 << 20
MAX_HEAD_BYTES = 64 << 10
# With the 2 s that a rollback may take, a silent database gets its 503 out within 10 s.
_DEADLINE_S = 7.5


@dataclass(frozen=True, kw_only=True)
class Settings:
    db: str = field(repr=False)
    retention_s: float = 24 * 3600
    wait_s: float = 1
    isolation: Literal["read-committed", "serializable"] = "read-committed"
    secrets: tuple[str, ...] = field(default=(), repr=False)
    webhook: str | None = field(default=None, repr=False)
    webhook_secrets: tuple[str, ...] = field(default=(), repr=False)

    @property
    def deadline_s(self) -> float:
        """How long a request may take. A long wait for a key in flight must still end in its 409."""
        return max(_DEADLINE_S, self.wait_s + 2)

    def connect(self) -> AsyncOnceward:
        return connect(
            self.db,
            retention=self.retention_s,
            wait=self.wait_s,
            isolation=self.isolation,
            secret=self.secrets or None,
        )
