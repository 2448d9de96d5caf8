"""What to check, and within which bounds."""

from dataclasses import dataclass

import httpx

from onceward.check.body import UNIQUE, with_other_amount


@dataclass(frozen=True, kw_only=True)
class Options:
    url: httpx.URL
    method: str
    key_header: str
    data: bytes
    other_data: bytes | None
    headers: httpx.Headers
    other_headers: httpx.Headers | None  # All of the second caller's headers.
    effects: httpx.URL | None
    effects_headers: httpx.Headers
    command: str | None
    kills: int
    max_writes: int
    timeout_seconds: float
    patience_seconds: float
    settle_seconds: float

    @property
    def has_unique(self) -> bool:
        return UNIQUE in self.data

    @property
    def changed_data(self) -> bytes | None:
        return with_other_amount(self.data) if self.other_data is None else self.other_data
