"""What only one of the HTTP libraries can do."""

import asyncio
import subprocess
import sys

import anyio
import httpx
import pytest
import requests

from onceward.client import AsyncRetryTransport, OutcomeUnknown, RetryTransport, key_of
from onceward.client.requests import RetryAdapter
from onceward.core.errors import InvalidKey, SetupError
from tests.client.scripted import answer, hang, head, lose


def test_importing_the_client_does_not_need_requests():
    code = "import sys; sys.modules['requests'] = sys.modules['urllib3'] = None; import onceward.client"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "step",
    [hang(), hang(head(201, {"Content-Length": 9})), answer(503, {"Retry-After": "30"})],
    ids=["awaiting the answer", "reading the body", "backing off"],
)
async def test_cancellation_frees_the_connection_and_keeps_the_key(server, step):
    server.script(step, 412, 201)
    inner = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=1))
    async with httpx.AsyncClient(
        transport=AsyncRetryTransport(origins=[server.url], transport=inner)
    ) as client:
        request = client.build_request("POST", server.url)
        task = asyncio.create_task(client.send(request))
        with anyio.fail_after(30):
            while not server.seen:
                await anyio.sleep(0.01)
        await asyncio.wait([task], timeout=0.1)
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as raised:
            await task
        assert key_of(request) in raised.value.__notes__[0]
        with pytest.raises(OutcomeUnknown, match="412"):
            await client.send(request)
        response = await client.send(request)
    assert server.keys == [key_of(response)] * 3


async def test_the_deadline_bounds_a_transport_that_ignores_timeouts():
    inner = httpx.MockTransport(lambda request: anyio.sleep_forever())
    transport = AsyncRetryTransport(origins=["http://api.test"], deadline=0.1, transport=inner)
    async with httpx.AsyncClient(transport=transport) as client:
        with pytest.raises(OutcomeUnknown):
            await client.post("http://api.test")


async def test_concurrent_calls_have_their_own_keys(server):
    async with httpx.AsyncClient(transport=AsyncRetryTransport(origins=[server.url])) as client:
        responses = await asyncio.gather(*(client.post(server.url) for _ in range(20)))
    assert {key_of(response) for response in responses} == set(server.keys)
    assert len(set(server.keys)) == 20


def test_an_auth_flow_that_builds_new_requests_keeps_the_key(server):
    class Refresh(httpx.Auth):
        def auth_flow(self, request):
            yield request
            yield httpx.Request("POST", f"{server.url}/token")
            yield httpx.Request("POST", request.url, headers=request.headers, content=request.content)

    server.script(401, 200, 201)
    with httpx.Client(transport=RetryTransport(origins=[server.url]), auth=Refresh()) as client:
        client.post(server.url, json={})
    assert server.keys[0] == server.keys[2] != server.keys[1]


def test_two_different_keys_are_refused(server):
    with httpx.Client(transport=RetryTransport(origins=[server.url])) as client, pytest.raises(InvalidKey):
        client.post(server.url, headers=[("Idempotency-Key", "a"), ("Idempotency-Key", "b")])


def test_copies_of_an_unsent_prepared_request_are_separate_intents(server):
    server.script(400)
    template = requests.Request("POST", server.url).prepare()
    with requests.Session() as session:
        session.trust_env = False
        session.mount(server.url, RetryAdapter(origins=[server.url]))
        session.send(template.copy())
        session.send(template.copy())
    assert len(set(server.keys)) == 2


def test_a_proxy_that_hangs_up_may_have_passed_the_request_on(server, other):
    other.script(lose, 412)
    with requests.Session() as session:
        session.trust_env = False
        session.mount(server.url, RetryAdapter(origins=[server.url]))
        with pytest.raises(OutcomeUnknown):
            session.post(server.url, proxies={"http": other.url})
    assert len(other.seen) == 2


def test_unfit_inner_transports_are_refused():
    with pytest.raises(SetupError, match="max_retries"):
        RetryAdapter(origins=[], adapter=requests.adapters.HTTPAdapter(max_retries=3))
    with pytest.raises(SetupError, match="AsyncRetryTransport"):
        RetryTransport(origins=[], transport=httpx.AsyncHTTPTransport())
    with pytest.raises(SetupError, match="must be an async"):
        AsyncRetryTransport(origins=[], transport=httpx.HTTPTransport())
