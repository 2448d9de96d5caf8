import asyncio
import contextlib

import httpx
import pytest
import requests

from onceward.client import AsyncRetryTransport, RetryTransport, retry
from onceward.client.requests import RetryAdapter
from tests.client.scripted import ScriptedServer


class Httpx:
    """The three clients behind one blocking face, in the terms of httpx."""

    errors = httpx.TransportError

    def __init__(self, mount=None, **options):
        self.client = httpx.Client(
            **self.placed(RetryTransport(**options), mount), follow_redirects=True, trust_env=False
        )

    @staticmethod
    def placed(transport, mount):
        return {"mounts": {mount: transport}} if mount else {"transport": transport}

    def build(self, method, url, **options):
        return self.client.build_request(method, url, **options)

    def send(self, request, **options):
        return self.client.send(request, **options)

    def request(self, method, url, **options):
        return self.send(self.build(method, url, **options))

    def post(self, url, **options):
        return self.request("POST", url, **options)

    def post_with_digest(self, url, **options):
        return self.send(self.build("POST", url, **options), auth=httpx.DigestAuth("user", "password"))

    def first_piece(self, url):
        with self.client.stream("POST", url) as response:
            return next(response.iter_bytes())

    def close(self):
        self.client.close()


class AsyncHttpx(Httpx):
    def __init__(self, mount=None, **options):
        self.runner = asyncio.Runner()
        self.client = httpx.AsyncClient(
            **self.placed(AsyncRetryTransport(**options), mount), follow_redirects=True, trust_env=False
        )

    def build(self, method, url, content=None, **options):
        async def pieces():
            for piece in content:
                yield piece

        body = content if isinstance(content, bytes | None) else pieces()
        return self.client.build_request(method, url, content=body, **options)

    def send(self, request, **options):
        return self.runner.run(self.client.send(request, **options))

    def first_piece(self, url):
        async def read():
            async with self.client.stream("POST", url) as response:
                return await anext(response.aiter_bytes())

        return self.runner.run(read())

    def close(self):
        self.runner.run(self.client.aclose())
        self.runner.close()


class Requests(Httpx):
    errors = requests.RequestException

    def __init__(self, mount=None, **options):
        self.client = requests.Session()
        self.client.trust_env = False
        adapter = RetryAdapter(**options)
        for prefix in [mount] if mount else ["http://", "https://"]:
            self.client.mount(prefix, adapter)

    def build(self, method, url, content=None, **options):
        return self.client.prepare_request(requests.Request(method, url, data=content, **options))

    def request(self, method, url, content=None, **options):
        return self.client.request(method, url, data=content, **options)

    def post_with_digest(self, url, **options):
        return self.post(url, auth=requests.auth.HTTPDigestAuth("user", "password"), **options)

    def first_piece(self, url):
        with self.client.post(url, stream=True) as response:
            return response.raw.read1()


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def other():
    with ScriptedServer() as server:
        yield server


@pytest.fixture(params=[Httpx, AsyncHttpx, Requests], ids=lambda kind: kind.__name__)
def connect(request, server):
    with contextlib.ExitStack() as stack:

        def connect(**options):
            client = request.param(**{"origins": [server.url], "deadline": 30, **options})
            stack.callback(client.close)
            return client

        yield connect


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def few_attempts(monkeypatch):
    """No attempt starts after the first 0.5 s. Unlike a short deadline, this fails none that is slow."""

    class Call(retry._Call):
        def __init__(self, retrier, *arguments):
            super().__init__(retrier, *arguments)
            self._reserve_s = retrier.deadline_s - 0.5

    monkeypatch.setattr(retry, "_Call", Call)
