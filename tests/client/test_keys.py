"""One key per intent: across calls, request objects, redirects and auth flows."""

from uuid import UUID

import pytest

from onceward.client import OutcomeUnknown, key_of
from onceward.core.errors import InvalidKey
from tests.client.scripted import REPLAYED, answer, lose


def redirect(status, location):
    return answer(status, {"Location": location})


@pytest.mark.parametrize("spelling", ["order-1", '"order-1"'])
def test_the_callers_key_is_kept_and_the_next_call_gets_a_new_one(client, server, spelling):
    server.script(lose, 503, 201)
    assert key_of(client.post(server.url, headers={"idempotency-key": spelling})) == "order-1"
    client.post(server.url)
    client.post(server.url)
    assert server.keys[:3] == [spelling] * 3
    assert UUID(server.keys[3]) != UUID(server.keys[4])


def test_a_bad_key_is_refused_before_sending(client, server):
    for key in ["", '"open', "k" * 256]:
        with pytest.raises(InvalidKey):
            client.post(server.url, headers={"Idempotency-Key": key})
    assert not server.seen


def test_a_caller_resumes_with_the_key_of_the_error(connect, server):
    server.script(answer(503, {"Retry-After": "3600"}), answer(201, REPLAYED))
    with pytest.raises(OutcomeUnknown) as raised:
        connect().post(server.url)
    assert connect().post(server.url, headers={"Idempotency-Key": raised.value.key}).status_code == 201
    assert server.keys == [raised.value.key] * 2


def test_a_request_object_keeps_its_key_and_its_doubt_until_it_is_settled(client, server):
    server.script(answer(503, {"Retry-After": "3600"}), 412, 201)
    request = client.build("POST", server.url, json={})
    assert key_of(request) is None
    for _ in range(2):
        with pytest.raises(OutcomeUnknown):
            client.send(request)
    first, second = client.send(request), client.send(request)
    assert server.keys == [key_of(first)] * 3 + [key_of(second)]
    assert key_of(first) != key_of(second) == key_of(request)


def test_a_request_object_always_keeps_the_callers_key(client, server):
    server.script(redirect(303, "/done"), 200, 201)
    request = client.build("POST", server.url, headers={"Idempotency-Key": "one"})
    client.send(request)
    client.send(request)
    request.headers["Idempotency-Key"] = "two"
    client.send(request)
    assert server.keys == ["one", None, "one", "two"]


@pytest.mark.parametrize("status", [307, 308])
def test_the_key_and_a_streamed_body_follow_redirects_among_listed_origins(connect, server, other, status):
    server.script(redirect(status, "/b"), redirect(status, other.url))
    other.script(lose, 201)
    response = connect(origins=[server.url, other.url]).post(server.url, content=iter([b"a", b"b"]))
    assert server.keys + other.keys == [key_of(response)] * 4
    assert {seen.body for seen in server.seen + other.seen} == {b"ab"}


@pytest.mark.parametrize("mounted", [False, True])
@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "mine"}])
def test_the_key_does_not_follow_a_redirect_elsewhere(connect, server, other, mounted, headers):
    client = connect(mount=server.url if mounted else None)
    for status in (302, 303, 307):
        server.script(redirect(status, other.url))
        assert key_of(client.post(server.url, headers=headers)) == server.keys[-1]
    assert other.keys == [None] * 3


def test_the_key_survives_a_detour(client, server, other):
    server.script(redirect(307, other.url), 201)
    other.script(redirect(307, server.url))
    response = client.post(server.url)
    assert (server.keys, other.keys) == ([key_of(response)] * 2, [None])


@pytest.mark.parametrize("failure", [lose, 401, 503], ids=["hang-up", "401", "503"])
def test_a_failure_after_see_other_does_not_pass_for_a_failed_payment(client, server, failure, few_attempts):
    server.script(redirect(303, "/receipt"), failure)
    request = client.build("POST", server.url)
    with pytest.raises(OutcomeUnknown) as raised:
        client.send(request)
    server.script(answer(303, {"Location": "/receipt", **REPLAYED}), 200)
    client.send(request)
    client.send(request)
    first, again, later = filter(None, server.keys)
    assert raised.value.key == first == again != later


def test_an_auth_challenge_keeps_the_key_and_a_streamed_body(client, server):
    challenge = answer(401, {"WWW-Authenticate": 'Digest realm="r", nonce="n", qop="auth"'})
    server.script(challenge, lose, 201)
    response = client.post_with_digest(server.url, content=iter([b"a", b"b"]))
    assert response.status_code == 201
    assert server.keys == [key_of(response)] * 3
    assert [seen.body for seen in server.seen] == [b"ab"] * 3
    assert server.seen[2].headers["authorization"].startswith("Digest")
