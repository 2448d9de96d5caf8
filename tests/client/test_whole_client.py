"""`with_retries`: no option of the client takes a request around the retries."""

import httpx
import pytest

from onceward import SetupError
from onceward.client import RetryTransport, key_of, with_retries
from tests.client.scripted import lose


@pytest.mark.parametrize("kind", [httpx.Client, httpx.AsyncClient])
@pytest.mark.parametrize("route", ["direct", "proxy", "environment", "exempt"])
async def test_each_route_keeps_the_key_and_retries(server, other, monkeypatch, kind, route):
    monkeypatch.setenv("http_proxy", other.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1" if route == "exempt" else "")
    options = {"direct": {"trust_env": False}, "proxy": {"trust_env": False, "proxy": other.url}}
    reached, passed = (other, server) if route in ("proxy", "environment") else (server, other)
    reached.script(lose, 201)
    client = with_retries(kind(**options.get(route, {})), origins=iter([server.url]))
    if kind is httpx.Client:
        with client:
            answer = client.post(server.url, json={})
    else:
        async with client:
            answer = await client.post(server.url, json={})
    assert answer.status_code == 201
    assert key_of(answer)
    assert (reached.keys, passed.seen) == ([key_of(answer)] * 2, [])


def test_retries_are_not_stacked(server):
    with (
        httpx.Client(transport=RetryTransport(origins=[server.url])) as client,
        pytest.raises(SetupError, match="retries already"),
    ):
        with_retries(client, origins=[server.url])
