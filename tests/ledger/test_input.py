"""Input as people send it is understood, and the rest gets a problem that names the cause."""

import http.client
import json
import socket

import pytest

from tests.ledger.served import problem, replayed

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
CLEAN = b'{"from":"A","to":"B","amount":100}'


def send(client, body, content_type=JSON, key="k", path="/transfers"):
    headers = {"Idempotency-Key": key, **({"Content-Type": content_type} if content_type else {})}
    return client.post(path, content=body, headers=headers)


def with_amount(text):
    return CLEAN.replace(b"100", text)


def raw(server, *pieces):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        for piece in pieces:
            connection.sendall(piece)
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, json.loads(response.read())


def test_other_spellings_of_a_request_replay_it(alice):
    first = send(alice, CLEAN)
    for body, content_type in [
        (b'{\r\n  "amount": 100,\r\n  "to": "B",\r\n  "from": "\\u0041"\r\n}\r\n', JSON),
        (b"\xef\xbb\xbf" + CLEAN, "Application/JSON; charset=UTF-8"),
        (CLEAN, "application/vnd.api+json"),
        (CLEAN, FORM),
        (CLEAN, None),
        (iter([CLEAN[:9], CLEAN[9:]]), JSON),
    ]:
        again = send(alice, body, content_type)
        assert (again.content, replayed(again)) == (first.content, True), body


def test_forms_are_read(alice):
    first = send(alice, b"from=A&to=B&amount=100&reference=caf%C3%A9+7", FORM)
    assert (first.json()["amount"], first.json()["reference"]) == (100, "café 7")
    assert replayed(send(alice, b"reference=caf%C3%A9+7&amount=100&to=B&from=A", FORM))
    assert send(alice, b"from=A&to=B&amount=1\r\n", FORM, key="line end").json()["amount"] == 1
    assert send(alice, CLEAN, "text/plain;charset=UTF-8", key="fetch").status_code == 201
    assert send(alice, CLEAN, key="slash", path="/transfers/").status_code == 201


def test_a_bad_body_names_its_cause_and_changes_nothing(alice):
    for body, content_type, cause in [
        (b"", JSON, "empty"),
        (CLEAN[:-1], JSON, "truncated"),
        (CLEAN + CLEAN, JSON, "trailing"),
        (b"[]", JSON, "object"),
        (b"null", JSON, "object"),
        (b"[" * 500_000, JSON, ""),
        (b'{"from":"A","to":"B"}', JSON, "amount"),
        (CLEAN.replace(b"from", b"From"), JSON, "From"),
        (CLEAN.replace(b'"A"', b"1"), JSON, "from"),
        (CLEAN.replace(b"A", b""), JSON, "from"),
        (CLEAN.replace(b"A", b"A" * 65), JSON, "64"),
        (CLEAN.replace(b"A", b"\\u0000"), JSON, "NUL"),
        (CLEAN.replace(b"A", b"\\ud800"), JSON, "surrogate"),
        (CLEAN.replace(b"A", b"\xe9"), JSON, "UTF-8"),
        (CLEAN.decode().encode("utf-16"), JSON, "UTF-8"),
        (with_amount(b'1,"amount":100'), JSON, "twice"),
        (with_amount(b'1,"reference":""'), JSON, "reference"),
        (with_amount(b'1,"reference":"%b"' % (b"r" * 256)), JSON, "255"),
        *[
            (with_amount(text), JSON, "whole number")
            for text in (b"1.5", b"1.0", b"1e2", b'"1"', b"true", b"null")
        ],
        *[(with_amount(text), JSON, "amount") for text in (b"0", b"-1", b"%d" % 2**63, b"9" * 500_000)],
        *[
            (b"from=A&to=B&amount=" + text, FORM, "amount")
            for text in (b"", b"1.00", b"1,000", b"1_0", b"-1")
        ],
        (b"from=A&to=B&amount=1&amount=2", FORM, "twice"),
        (b"from=%E9&to=B&amount=1", FORM, "UTF-8"),
        (b"a=1&" * 200_000, FORM, "fields"),
        (b"from=A&to=B&amount=1", JSON, "JSON"),
        (b"<transfer/>", "text/xml", "Content-Type"),
    ]:
        detail = problem(send(alice, body, content_type), 400, "invalid-request")
        assert cause in detail, body[:80]
        assert len(detail) < 300
    assert alice.balances() == {"A": 500, "B": 200}
    assert send(alice, CLEAN).status_code == 201


@pytest.mark.parametrize(
    ("field", "value"),
    [("id", ""), ("balance", -1), ("balance", 2**63), ("name", "n" * 256), ("currency", "€"), ("version", 9)],
)
def test_a_bad_account_is_refused(alice, field, value):
    refusal = alice.post("/accounts", json={"id": "C", "balance": 1, field: value})
    assert field in problem(refusal, 400, "invalid-request")
    assert list(alice.balances()) == ["A", "B"]


def test_a_bad_query_names_its_cause(alice):
    other_list = alice.get("/accounts?limit=1").json()["next"]
    for query in (
        "limit=0",
        "limit=1001",
        "limit=ten",
        "cursor=!",
        f"cursor={other_list}",
        "account=%00",
        "acount=A",
    ):
        assert query.partition("=")[0] in problem(alice.get(f"/transfers?{query}"), 400, "invalid-request")


def test_bad_paths_and_methods_get_problems(alice):
    for path in ("/nowhere", "/accounts/%00", "/accounts/%E9", "/health/x", "/transfers/x"):
        problem(alice.get(path), 404, "not-found")
    refusal = alice.put("/transfers")
    problem(refusal, 405, "method-not-allowed")
    assert refusal.headers["allow"] == "GET, HEAD, POST"
    assert alice.head("/accounts/A").headers["etag"] == alice.get("/accounts/A").headers["etag"]


def test_the_body_limit_is_one_mebibyte(alice):
    problem(send(alice, CLEAN.ljust(2**20 + 1)), 413, "request-too-large")
    problem(send(alice, iter([CLEAN, *[b" " * 2**20] * 10])), 413, "request-too-large")
    assert send(alice, CLEAN.ljust(2**20)).status_code == 201


def head(client, *lines):
    lines = ["POST /transfers HTTP/1.1", "Host: x", f"Authorization: Bearer {client.api_key}", *lines]
    return "\r\n".join([*lines, "", ""]).encode()


def test_a_declared_excess_is_refused_before_it_is_sent(shared, alice):
    assert raw(shared, head(alice, "Idempotency-Key: k", f"Content-Length: {2**40}"))[0] == 413


def test_broken_http_gets_a_problem(shared, alice):
    for request in (head(alice, "Idempotency-Key: a\x01b"), b"CONNECT x:1 HTTP/1.1\r\n\r\n"):
        status, body = raw(shared, request)
        assert (status, body["type"]) == (400, "urn:onceward:invalid-request")


def test_endless_headers_are_cut_off(shared, alice):
    assert alice.get("/accounts", headers={"Cookie": "c" * 60_000}).status_code == 200
    with pytest.raises(ConnectionError):
        raw(shared, b"GET /health HTTP/1.1\r\nCookie: ", *[b"c" * 2**20] * 64)


def test_an_offer_of_http2_does_not_lose_the_body(shared, alice):
    """Java's HttpClient and `curl --http2` make this offer."""
    offer = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"]
    request = head(alice, "Idempotency-Key: k", f"Content-Length: {len(CLEAN)}", *offer)
    status, body = raw(shared, request + CLEAN[:5], CLEAN[5:])
    assert (status, body.get("amount")) == (201, 100), body


def test_half_a_request_changes_nothing(shared, alice):
    form = b"from=A&to=B&amount=100"
    with socket.create_connection(("127.0.0.1", shared.port)) as connection:
        connection.sendall(head(alice, "Idempotency-Key: k", f"Content-Length: {len(form)}") + form[:-1])
    assert send(alice, form, FORM).status_code == 201
    assert alice.balances() == {"A": 400, "B": 300}


@pytest.mark.parametrize(
    "bodies",
    [
        ["from=A&to=B&amount=1", "\ufeffamount=1&from=A&to=B\r\n"],
        ['{"from":"A","to":"B","amount":1}', '{"amount": 1, "from": "A", "to": "B"}\n'],
    ],
)
def test_bodies_that_read_alike_replay_alike(alice, bodies):
    answers = [
        alice.post("/transfers", content=body, headers={"Idempotency-Key": "k", "Content-Type": media_type})
        for media_type in ("application/x-www-form-urlencoded", "text/plain;charset=UTF-8", "")
        for body in bodies
    ]
    assert {(each.status_code, each.content) for each in answers} == {(201, answers[0].content)}
