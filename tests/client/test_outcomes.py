"""What is retried, what is returned, and what is an unknown outcome."""

import logging
import pickle
import ssl
import subprocess
import threading
import time

import pytest

from onceward.client import OutcomeUnknown, key_of
from tests.client.scripted import REPLAYED, ScriptedServer, answer, cut, hang, head, lose, raw, trickle

FAULTS = {
    "hang-up": lose,
    "half a status line": raw(b"HTTP/1.1 20"),
    "half the headers": raw(b"HTTP/1.1 201 Created\r\nContent-Ty"),
    "not HTTP": raw(b"hello\r\n\r\n"),
    "no body": cut(sent=b""),
    "half a body": cut(),
    "half a chunked body": raw(head(201, {"Transfer-Encoding": "chunked"}) + b"1\r\n{\r\n"),
    "in flight": answer(409, {"Retry-After": "0"}),
    **{str(status): status for status in (408, 425, 429, 500, 502, 503, 504, 524)},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_retried_with_the_same_key_and_bytes(client, server, fault):
    server.script(FAULTS[fault], answer(201, REPLAYED, b'{"id": 1}'))
    response = client.post(server.url, json={"amount": 100})
    assert (response.status_code, response.json()) == (201, {"id": 1})
    assert response.headers["Idempotent-Replayed"] == "true"
    first, second = server.seen
    assert first[:4] == second[:4]
    assert server.keys[0] == key_of(response) == response.request.headers["Idempotency-Key"]


def test_a_refusal_of_the_only_attempt_is_returned(client, server):
    for count, status in enumerate([400, 401, 402, 403, 404, 409, 410, 412, 422, 428, 501], 1):
        server.script(status)
        assert client.post(server.url).status_code == status
        assert len(server.seen) == count


@pytest.mark.parametrize("status", [307, 400, 401, 403, 412, 422, 429])
def test_a_refusal_after_a_lost_answer_proves_nothing(client, server, status):
    server.script(lose, answer(status, {"Retry-After": "3600", "Location": "/b"}, b'{"why": "no"}'))
    with pytest.raises(OutcomeUnknown, match=f"status {status}") as raised:
        client.post(server.url)
    assert server.keys == [raised.value.key] * 2
    assert (raised.value.response.status_code, raised.value.response.json()) == (status, {"why": "no"})


@pytest.mark.parametrize("fault", ["half a body", "in flight", "500", "502", "503", "504"])
def test_doubt_outlives_later_attempts(client, server, fault):
    server.script(FAULTS[fault], 429, 412)
    with pytest.raises(OutcomeUnknown):
        client.post(server.url)


def test_a_rate_limit_leaves_no_doubt(client, server):
    server.script(429, 412)
    assert client.post(server.url).status_code == 412


@pytest.mark.parametrize(
    ("status", "headers"), [(200, {}), (402, {}), (404, REPLAYED), (409, REPLAYED), (422, REPLAYED)]
)
def test_an_answer_that_knows_the_key_ends_the_doubt(client, server, status, headers):
    server.script(lose, answer(status, {"Retry-After": "0", **headers}))
    assert client.post(server.url).status_code == status
    assert len(server.seen) == 2


def test_a_bare_409_after_a_lost_answer_may_mean_in_flight(client, server):
    server.script(lose, 409, 409, answer(201, REPLAYED))
    assert client.post(server.url).status_code == 201


def test_a_404_after_a_lost_answer_counts_only_if_it_replays(client, server):
    server.script(lose, 404, answer(404, REPLAYED))
    assert client.post(server.url).status_code == 404
    server.script(lose, 404)
    with pytest.raises(OutcomeUnknown):
        client.post(server.url)
    assert len(server.seen) == 6


@pytest.mark.parametrize(("step", "attempts"), [(500, 3), (answer(500, REPLAYED), 1)])
def test_a_lasting_500_is_an_unknown_outcome(client, server, step, attempts):
    server.script(step)
    with pytest.raises(OutcomeUnknown):
        client.post(server.url)
    assert len(server.seen) == attempts


def test_refused_connections_are_retried(connect):
    with ScriptedServer(listening=False) as late:
        client = connect(origins=[late.url])
        timer = threading.Timer(0.2, late.listen)
        timer.start()
        assert client.post(late.url).status_code == 201
        timer.join()
        assert len(late.seen) == 1


def test_a_request_that_never_left_raises_the_librarys_error(connect, few_attempts):
    with ScriptedServer(listening=False) as down:
        client = connect(origins=[down.url])
        with pytest.raises(client.errors):
            client.post(down.url)


def test_refused_connections_after_a_lost_answer_are_an_unknown_outcome(client, server, few_attempts):
    server.script(lambda server, connection: server.refuse())
    with pytest.raises(OutcomeUnknown) as raised:
        client.post(server.url)
    assert server.keys == [raised.value.key]
    assert isinstance(raised.value.__cause__, client.errors)


@pytest.fixture(scope="module")
def untrusted_tls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    subprocess.run([*command.split(), "-keyout", "k", "-out", "c"], cwd=folder, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "c", folder / "k")
    return context


def test_an_untrusted_certificate_fails_at_once(connect, untrusted_tls):
    with ScriptedServer(tls=untrusted_tls) as server:
        client = connect(origins=[server.url])
        with pytest.raises(client.errors, match="CERTIFICATE_VERIFY_FAILED"):
            client.post(server.url)
        assert len(server.connections) == 1


def test_a_header_that_cannot_be_sent_fails_at_once(client, server):
    with pytest.raises(client.errors, match="header value"):
        client.post(server.url, headers={"Authorization": "Bearer token\nb"})
    assert not server.seen


def test_retry_after_is_waited_for(client, server):
    server.script(answer(503, {"Retry-After": "1"}), 201)
    client.post(server.url)
    assert server.seen[1].at - server.seen[0].at >= 1


@pytest.mark.parametrize("wait", ["3600", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_retry_after_beyond_the_deadline_ends_the_call(client, server, wait):
    server.script(answer(429, {"Retry-After": wait}), answer(503, {"Retry-After": wait}))
    assert client.post(server.url).status_code == 429
    with pytest.raises(OutcomeUnknown):
        client.post(server.url)
    assert len(server.seen) == 2


@pytest.mark.parametrize(
    "step", [hang(), hang(head(201, {"Content-Length": 9})), trickle], ids=["silent", "stalled", "trickle"]
)
def test_the_deadline_bounds_an_attempt_without_a_timeout(connect, server, step):
    server.script(step)
    started = time.monotonic()
    with pytest.raises(OutcomeUnknown):
        connect(deadline=1.5).post(server.url, timeout=None)
    assert time.monotonic() - started < 20


def test_the_callers_timeout_ends_one_attempt_only(client, server):
    server.script(hang(), 201)
    assert client.post(server.url, timeout=0.3).status_code == 201
    assert len(set(server.keys)) == 1


def test_safe_methods_are_retried_anywhere_without_a_key(client, server, other):
    for target in (server, other):
        target.script(lose, 503, 412)
        assert client.request("GET", target.url).status_code == 412
        assert target.keys == [None] * 3


def test_safe_methods_never_have_an_unknown_outcome(client, server, few_attempts):
    server.script(answer(503, {"Retry-After": "60"}, b"later"))
    assert client.request("GET", server.url).content == b"later"
    server.script(lose)
    with pytest.raises(client.errors):
        client.request("GET", server.url)


def test_unsafe_methods_go_once_to_other_origins(client, other):
    for method in ("POST", "PATCH", "PUT", "DELETE"):
        other.script(503, lose)
        assert client.request(method, other.url).status_code == 503
        with pytest.raises(client.errors):
            client.request(method, other.url, headers={"Idempotency-Key": "mine"})
    assert other.keys == [None, "mine"] * 4


def test_errors_and_logs_hold_no_secrets_and_errors_cross_processes(client, server, caplog):
    caplog.set_level(logging.INFO, "onceward.client")
    server.script(lose, answer(412, body=b"hush"))
    with pytest.raises(OutcomeUnknown) as raised:
        client.post(f"{server.url}/hush?token=hush", headers={"Authorization": "hush"}, content=b"hush")
    assert "trying again" in caplog.text
    assert "hush" not in caplog.text + str(raised.value)
    assert pickle.loads(pickle.dumps(raised.value)).key == server.keys[0]
