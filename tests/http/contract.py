"""What each framework's test application implements, so that one suite can judge them all.

An application in `apps/`, listed in `pairs.py`:

- connects to `DATABASE_URL` with a pool of `POOL_SIZE`, passes `OPTIONS` to Onceward, and migrates;
- authenticates by running `caller_query(authorization_header)` as a real application would, through its
  ordinary session. No row is a 401, and the row's one column is the scope;
- serves POST and PATCH on each path of `ROUTES`, protected with `effects="database"` and those options;
- serves `/open` in the same way, unprotected and without authentication;
- has one handler for them all: `play(handler, headers)`, or `await play_async(...)`, and sends the `Reply`.

The request's `X-Do` header scripts the handler. Headers are not part of a fingerprint, so a retry can
behave differently from the attempt that it repeats.
"""

import gzip
import json
import os
import re
import signal
import uuid
from dataclasses import dataclass, field
from inspect import isawaitable
from pathlib import Path
from typing import Protocol

from onceward.core.runner import run_sync

DATABASE_URL = os.environ.get("DATABASE_URL", "")
POOL_SIZE = 2
OPTIONS = {"max_result_bytes": 100_000}
BINARY = bytes(range(256))
HOLD_TIMEOUT_SECONDS = 60
KNOWN_CALLERS = {"Bearer ann": "ann"}  # for an application whose authentication does not always query


def may_replay(request=None):
    """Frameworks differ in what they pass."""
    return not (Path(os.environ["MARKS"]) / "replays-forbidden").exists()


ROUTES = {
    "/do": {},
    "/other": {},
    "/named": {"operation": "named"},
    "/optional": {"required": False},
    "/brief": {"retention": 0.2},
    "/impatient": {"wait": 0},
    "/patient": {"wait": 60},
    "/volatile": {"exclude": ["sent_at"]},
    "/small": {"max_body_bytes": 1000},
    "/picky": {"recorded_statuses": [201, 418]},
    "/guarded": {"authorize_replay": may_replay},
    "/external": {"effects": "external", "wait": 60, "lease": 60},
}


class Handler(Protocol):
    """The framework's own ways of doing things. In an async application the methods may be async."""

    def sql(self, statement: str) -> list[tuple]:
        """Run it in the handler's transaction, beginning one if need be. Gives its rows, if any."""

    def commit(self) -> None: ...

    def rollback(self) -> None:
        """Also called at the end, with or without a transaction open."""

    def refuse(self, status: int) -> None:
        """Raise the error that the framework turns into this status."""

    def sleep(self, seconds: float) -> None: ...

    def on_commit(self, hook) -> None: ...

    def mark_final(self) -> None: ...

    def preconditions(self): ...


@dataclass
class Reply:
    status: int = 201
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    streamed: bool = False  # send `body` through the framework's streaming response


def caller_query(authorization):
    token = re.sub(r"[^\w-]", "", (authorization or "").removeprefix("Bearer "))
    return f"SELECT caller FROM tokens WHERE token = '{token}'"


def play(handler, headers):
    return run_sync(play_async(handler, headers))


async def play_async(handler, headers):
    script = _Script(handler, headers)
    script.mark("ran")
    try:
        for step in headers.get("x-do", "write commit").split():
            name, *arguments = step.split("=")
            await getattr(script, name)(*arguments)
    finally:
        await _done(handler.rollback())
    return script.reply


async def _done(result):
    return await result if isawaitable(result) else result


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


class _Script:
    """Each public coroutine is a step of `X-Do`."""

    def __init__(self, handler, headers):
        self.handler, self.headers = handler, headers
        self.name = headers["x-name"]
        run = uuid.uuid4().hex
        described = {"Content-Type": "application/json", "Location": f"/runs/{run}", "X-Run": run}
        self.reply = Reply(201, {**described, "Set-Cookie": f"run={run}"}, json.dumps({"run": run}).encode())

    def path(self, what):
        return Path(os.environ["MARKS"]) / f"{self.name}.{what}"

    def mark(self, what):
        with self.path(what).open("a") as file:
            file.write(".")

    async def sql(self, statement):
        return await _done(self.handler.sql(statement))

    async def write(self):
        await self.sql(f"INSERT INTO effects VALUES ('{self.name}')")

    async def orphan(self):
        await self.sql("INSERT INTO children VALUES (404)")

    async def commit(self):
        await _done(self.handler.commit())

    async def rollback(self):
        await _done(self.handler.rollback())

    async def conflict(self, times):
        if self.path("ran").stat().st_size <= int(times):
            await self.sql(
                "SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213"
                if DATABASE_URL.startswith("mysql")
                else "DO $$ BEGIN RAISE EXCEPTION USING ERRCODE = '40001'; END $$"
            )

    async def hold(self):
        self.mark("held")
        for _ in range(HOLD_TIMEOUT_SECONDS * 100):
            if self.path("released").exists():
                return
            await _done(self.handler.sleep(0.01))
        raise TimeoutError("The test never released the handler")

    async def die(self):
        _die()

    async def die_after_real_commit(self):
        self.handler.on_commit(_die)

    async def hook(self):
        self.handler.on_commit(lambda: self.mark("hooked"))

    async def final(self):
        self.handler.mark_final()

    async def crash(self):
        raise RuntimeError("Scripted failure")

    async def refuse(self, status):
        self.handler.refuse(int(status))

    async def status(self, status):
        self.reply.status = int(status)

    async def retry_after(self):
        self.reply.headers["Retry-After"] = "1"

    async def body(self, kind):
        reply = self.reply
        if kind == "none":
            reply.status, reply.body = 204, b""
        elif kind == "binary":
            reply.headers["Content-Type"], reply.body = "application/octet-stream", BINARY + reply.body
        elif kind == "gzip":
            reply.headers["Content-Encoding"], reply.body = "gzip", gzip.compress(reply.body)
        elif kind == "large":
            reply.body = b" " * (OPTIONS["max_result_bytes"] + 1)
        else:
            reply.streamed = True

    async def read(self):
        """Gives both kinds of precondition for the document."""
        rules, version = await self._document("")
        self.reply.headers["ETag"] = rules.etag(self.name, version, scope="all")
        self.reply.headers["X-Token"] = rules.token({self.name: version}, scope="all", purpose="edit")

    async def edit(self, kind):
        rules, version = await self._document("" if DATABASE_URL.startswith("sqlite") else " FOR UPDATE")
        if kind == "etag":
            rules.check_etag(self.headers.get("if-match"), self.name, version, scope="all")
        else:
            rules.check_token(self.headers.get("x-token"), {self.name: version}, scope="all", purpose="edit")
        await self.sql(f"UPDATE documents SET version = version + 1 WHERE name = '{self.name}'")

    async def _document(self, lock):
        rules = await _done(self.handler.preconditions())
        rows = await self.sql(f"SELECT version FROM documents WHERE name = '{self.name}'{lock}")
        return rules, rows[0][0] if rows else None
