"""Thousands of clients at little cost. Each transfer's amount is also its key, so rows show any repeat."""

import asyncio
import itertools
import json
import time
from contextlib import closing
from typing import NamedTuple

from tests.support.processes import HOST

new_amount = itertools.count(1).__next__


class Reply(NamedTuple):
    amount: int
    status: int
    headers: dict[str, str]
    document: dict
    seconds: float


class Client:
    """One connection of one tenant, paying from one account."""

    def __init__(self, port, api_key, account):
        self._port, self._api_key, self._account = port, api_key, account
        self._writer = None

    async def send(self, amount, padding=b"", *, withhold_bytes=0):
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_connection(HOST, self._port)
        self._amount, self._sent_s = amount, time.monotonic()
        body = json.dumps({"from": self._account, "to": f"{self._account}-payee", "amount": amount})
        head = f"POST /transfers HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {self._api_key}\r\n"
        head += f"Idempotency-Key: {amount}\r\nContent-Type: application/json\r\n"
        head += f"Content-Length: {len(body) + len(padding) + withhold_bytes}\r\n\r\n"
        self._writer.write((head + body).encode())
        self._writer.write(padding)
        await self._writer.drain()

    async def reply(self):
        status, *lines = (await self._reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        document = json.loads(await self._reader.readexactly(int(headers["content-length"])))
        return Reply(self._amount, int(status.split()[1]), headers, document, time.monotonic() - self._sent_s)

    async def transfer(self, amount=None, padding=b""):
        await self.send(amount or new_amount(), padding)
        return await self.reply()

    def close(self):
        if self._writer:
            self._writer.transport.abort()


async def once_only(client, amount=None, padding=b""):
    with closing(client):
        return await client.transfer(amount, padding)


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.02)
