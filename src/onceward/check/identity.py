"""Tells whether two answers speak of one operation.

Bytes cannot be compared: a correct replay may carry a new timestamp or request id. So the fields that name
an operation are learned from three answers, to a request, to its retry and to another request. A naming
field differs between the requests, and is not merely a clock, a trace id or an echo of what was sent.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from onceward.check.body import Path, dotted, leaves, load_json, words
from onceward.check.wire import Answer

_LOCATION: Path = ("Location header",)
_ID_WORDS = {"id", "uuid", "guid", "sid"}
_VOLATILE_WORDS = {
    *("request", "req", "trace", "correlation", "span", "debug", "log", "replayed"),
    *("time", "timestamp", "ts", "at", "date", "now", "created", "updated"),
    *("duration", "elapsed", "took", "latency", "ms", "server", "host", "worker", "pid"),
}
_TIME = re.compile(r"\d\d:\d\d:\d\d")


def _fields(answer: Answer) -> dict[Path, Any]:
    try:
        fields = dict(leaves(load_json(answer.content)))
    except ValueError:
        fields = {("body",): answer.content.decode(errors="replace")} if answer.content else {}
    if "location" in answer.headers:
        fields[_LOCATION] = answer.headers["location"]
    return fields


def _is_volatile(path: Path, value: Any) -> bool:
    name = words(path[-1]) if path else []
    return "meta" in path or bool(_VOLATILE_WORDS.intersection(name) or _TIME.search(str(value)))


def _is_id(path: Path) -> bool:
    return path == _LOCATION or bool(path and _ID_WORDS.intersection(words(path[-1])[-1:]))


def _is_own_id(path: Path) -> bool:
    return path in (_LOCATION, ("id",), ("data", "id"))


@dataclass(frozen=True)
class Identity:
    paths: tuple[Path, ...] = ()

    @classmethod
    def learn(
        cls, first: Answer, retry: Answer, other: Answer, *, sent: Collection[str], counted_once: bool
    ) -> Self:
        """`sent` holds the first request's own values. `counted_once` says that its retry had no effect."""
        fields, retried, others = _fields(first), _fields(retry) if retry.ok else {}, _fields(other)
        distinct = [
            path
            for path, value in fields.items()
            if others.get(path, value) != value
            and not _is_volatile(path, value)
            and not any(text in str(value) for text in sent)
        ]
        stable = [path for path in distinct if retried.get(path, fields[path]) == fields[path]]
        may_name = _is_own_id if counted_once or retry.says_replayed else _is_id
        for paths in (
            [path for path in stable if _is_id(path)],
            [path for path in distinct if may_name(path)],
            # Any other field may be a live figure, such as a balance, so a count is trusted over it.
            [] if counted_once else stable,
        ):
            if paths:
                return cls(tuple(paths))
        return cls()

    @classmethod
    def of_created(cls, answer: Answer) -> Self:
        """For when nothing could be learned: a 201 names the thing that it made."""
        return cls(tuple(filter(_is_own_id, _fields(answer))) if answer.status == 201 else ())

    def same(self, one: Answer, other: Answer) -> bool | None:
        """None when the answers do not show it."""
        ones, others = _fields(one), _fields(other)
        shared = [path for path in self.paths if None not in (ones.get(path), others.get(path))]
        return all(ones[path] == others[path] for path in shared) if shared and one.ok and other.ok else None

    def __str__(self) -> str:
        return " and ".join(dotted(path) or "body" for path in self.paths[:2])
