"""Impatient clients that retry, send copies, race for tokens, and write down all that they see."""

import asyncio
import itertools
import json
import random
import time
from collections import defaultdict
from typing import NamedTuple

import httptools

from tests.support.processes import HOST

RICH = [f"rich{number}" for number in range(200)]
POOR = [f"poor{number}" for number in range(4)]  # whether they can pay changes all the time
QUIET = [f"quiet{number}" for number in range(40)]  # only for tokens, so that most races have a winner
OPENING = dict.fromkeys(RICH + QUIET, 10**12) | dict.fromkeys(POOR, 0)

_PATIENCE_SECONDS = 1.5
_GIVE_UP_SECONDS = 180
_SETTLED = (201, 402, 412, 422)


class Intent(NamedTuple):
    key: str | None
    source: str
    target: str
    amount: int
    token: str | None = None


class Reply:
    """Filled in by httptools. `status` stays None if no whole answer came."""

    def __init__(self):
        self.status, self.headers, self.body, self.complete = None, {}, b"", False

    def on_header(self, name, value):
        self.headers[name.lower()] = value

    def on_body(self, chunk):
        self.body += chunk

    def on_message_complete(self):
        self.complete = True


class Wire:
    """Keep-alive HTTP, at a tenth of what httpx would take from the servers under test."""

    def __init__(self, credential):
        self._headers = {"Host": HOST, "Authorization": credential, "Content-Type": "application/json"}
        self._idle = defaultdict(list)

    async def post(self, port, path, body, headers):
        content, reply, writer = json.dumps(body), Reply(), None
        headers = self._headers | headers | {"Content-Length": len(content)}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items() if value)
        parser, idle = httptools.HttpResponseParser(reply), self._idle[port]
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                reader, writer = idle.pop() if idle else await asyncio.open_connection(HOST, port)
                writer.write(f"POST {path} HTTP/1.1\r\n{head}\r\n{content}".encode())
                while not reply.complete and (chunk := await reader.read(65_536)):
                    parser.feed_data(chunk)
        except OSError:
            pass
        finally:
            if reply.complete:
                reply.status = parser.get_status_code()
                idle.append((reader, writer))
            elif writer:
                writer.close()
        return reply

    def close(self):
        for _, writer in itertools.chain(*self._idle.values()):
            writer.close()


class Clients:
    """An operation is one transfer, sent until it is settled."""

    def __init__(self, ports, credential, seed):
        self.requests = []
        self.operations = 0
        self._ports, self._wire, self._seed = ports, Wire(credential), seed
        self._amounts = itertools.count(1)
        self._keyed, self._troubled = [], []
        self._avoided_until = dict.fromkeys(ports, 0.0)
        self._started = time.monotonic()

    async def run(self, callers, finished):
        """Work until `finished()`, then ask once more about the keys that met a fault."""
        try:
            async with asyncio.TaskGroup() as group:
                for number in range(callers):
                    group.create_task(self._call(random.Random(f"{self._seed}/{number}"), finished))
            troubled, dice = self._troubled.copy(), random.Random(self._seed)
            for start in range(0, len(troubled), callers):
                await asyncio.gather(*(self._settle(each, dice) for each in troubled[start:][:callers]))
        finally:
            self._wire.close()

    async def _call(self, dice, finished):
        while not finished():
            await asyncio.gather(*(self._settle(each, dice) for each in await self._plan(dice)))

    async def _plan(self, dice):
        roll = dice.random()
        if roll < 0.03:
            return await self._race(dice)
        if roll < 0.13 and self._keyed:
            earlier = dice.choice(self._keyed[-200:] if dice.random() < 0.5 else self._keyed)
            return [earlier._replace(amount=next(self._amounts)) if roll < 0.05 else earlier]
        source, target = dice.sample(RICH, 2)
        if roll < 0.20:
            source = dice.choice(POOR)
        elif roll < 0.24:
            target = dice.choice(POOR)
        amount = next(self._amounts)
        self._keyed.append(intent := Intent(f"key-{amount}", source, target, amount))
        return [intent] * (3 if dice.random() < 0.05 else 1)

    async def _race(self, dice):
        source, target = dice.sample(QUIET, 2)
        pair = {"from": source, "to": target}
        reply = await self._wire.post(self._choose_port(dice), "/transfer-preconditions", pair, {})
        if reply.status != 200:
            await asyncio.sleep(0.05)
            return []
        token = json.loads(reply.body)["token"]
        amounts = list(itertools.islice(self._amounts, 3))
        keys = [None, *(f"key-{amount}" for amount in amounts[1:])]
        dice.shuffle(keys)
        return [Intent(key, source, target, amount, token) for key, amount in zip(keys, amounts, strict=True)]

    def _choose_port(self, dice):
        now = time.monotonic()
        return dice.choice([port for port in self._ports if self._avoided_until[port] < now] or self._ports)

    async def _settle(self, intent, dice):
        deadline = time.monotonic() + _GIVE_UP_SECONDS
        for attempt in itertools.count():
            if await self._send(intent, self._choose_port(dice)) in _SETTLED:
                break
            if time.monotonic() > deadline:
                raise TimeoutError(f"{intent} was never settled. The last request: {self.requests[-1]}")
            await asyncio.sleep(dice.uniform(0, min(0.02 * 2**attempt, 0.4)))
        if attempt and intent.key:
            self._troubled.append(intent)
        self.operations += 1

    async def _send(self, intent, port):
        order = {"from": intent.source, "to": intent.target, "amount": intent.amount}
        headers = {"Idempotency-Key": intent.key, "Transfer-Precondition": intent.token}
        sent = time.monotonic()
        reply = await self._wire.post(port, "/transfers", order, headers)
        if reply.status is None:  # as a load balancer would
            self._avoided_until[port] = time.monotonic() + 0.3
        self.requests.append(
            {
                **order,
                "key": intent.key,
                "token": intent.token,
                "port": port,
                "sent": round(sent - self._started, 3),
                "ended": round(time.monotonic() - self._started, 3),
                "status": reply.status,
                "replayed": reply.headers.get(b"idempotent-replayed") == b"true",
                "retry_after": reply.headers.get(b"retry-after", b"").isdigit(),
                "body": reply.body.decode(),
            }
        )
        return reply.status
