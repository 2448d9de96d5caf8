"""Consent, bounds, secrecy and bad input."""

import json
import re
import socket

import pytest

from onceward.check.report import Report

BODY = '{"to": "B", "amount": 5}'


@pytest.fixture
def runs(monkeypatch):
    """Stands in for the run, and takes sockets away, so that nothing can reach the addresses named here."""
    started = []

    def run(options, progress):
        started.append(options)
        return Report(url="", error="not really run")

    def refuse(*_, **__):
        pytest.fail("The network was touched")

    monkeypatch.setattr("onceward.cli.check.run", run)
    monkeypatch.setattr(socket, "socket", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    return started


@pytest.mark.parametrize("host", ["api.invalid", "192.0.2.1", "127.0.0.1.invalid", "localhost@api.invalid"])
@pytest.mark.parametrize("answer", ["n\n", "\n", ""])
def test_another_host_needs_consent(invoke, runs, host, answer):
    result = invoke(f"https://{host}/pay", "-d", BODY, input=answer)
    assert (result.exit_code, runs) == (2, [])
    assert "250 at most" in result.stderr
    assert "nothing was sent" in result.stdout


@pytest.mark.parametrize(
    ("host", "options", "answer"),
    [
        ("api.invalid", (), "y\n"),
        ("api.invalid", ("--yes",), ""),
        ("LOCALHOST", (), ""),
        ("127.0.0.2", (), ""),
        ("[::1]", (), ""),
    ],
)
def test_consent_or_loopback_starts_the_run(invoke, runs, host, options, answer):
    result = invoke(f"http://{host}/pay", "-d", BODY, *options, input=answer)
    assert len(runs) == 1
    assert ("not loopback" in result.stderr) == bool(answer)


def test_every_option_reads_the_environment(invoke, runs):
    from onceward.cli.check import check

    assert all(p.envvar == "ONCEWARD_" + p.opts[0].strip("-").replace("-", "_").upper() for p in check.params)
    environment = {
        "ONCEWARD_URL": "http://127.0.0.1/pay",
        "ONCEWARD_DATA": BODY,
        "ONCEWARD_HEADER": "Authorization: Bearer a b\r\nX-Team: c",
        "ONCEWARD_PATIENCE": "2m",
        "ONCEWARD_METHOD": "patch",
        "ONCEWARD_JSON": "1",
    }
    assert json.loads(invoke(env=environment).stdout)["exit_code"] == 2
    [options] = runs
    assert (options.headers["authorization"], options.headers["x-team"]) == ("Bearer a b", "c")
    assert (options.patience_seconds, options.method) == (120, "PATCH")


@pytest.mark.parametrize("body", [BODY, "to=B&amount=5"])
def test_a_body_file_as_editors_save_it(invoke, runs, tmp_path, body):
    (tmp_path / "body").write_bytes(b"\xef\xbb\xbf" + body.encode() + b"\r\n")
    invoke("http://127.0.0.1/pay", "-d", f"@{tmp_path / 'body'}")
    assert runs[0].data == body.encode()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("-H", "Bearer hunter2"), "'Name: value'"),
        (("-H", "A: hunter2\nB: c"), "printable"),
        (("-H", "idempotency-key: hunter2"), "Leave out"),
        (("-H", "A: hunter2", "--other-header", "a: hunter2"), "different caller"),
        (
            ("-H", "Authorization: Bearer hunter2", "--other-header", "Authorization: bearer hunter2"),
            "different",
        ),
        (("-d", '{"a":1,"b":2}', "--other-data", '{"b": 2, "a": 1}'), "must differ"),
        (("-d", "a=1&b=2", "--other-data", "b=2&a=1"), "must differ"),
        (("-d", "{'amount': 5}"), "neither JSON nor a form"),
        (("-d", "@/no/such/file"), "cannot read"),
        (("--effects", "me:hunter2@localhost/count"), "whole URL"),
        (("--command", "true"), "needs --effects"),
        (("--settle", "5"), "such as 500ms"),
    ],
)
def test_bad_input_is_named(invoke, runs, options, cause):
    result = invoke("http://127.0.0.1/pay", "-d", BODY, *options)
    assert (result.exit_code, runs) == (2, [])
    assert cause in result.stderr
    assert "hunter2" not in result.output


def test_the_table_shows_evidence_but_no_credential(invoke, serve):
    api = serve("echoes", "no_fingerprint", "shared_keys")
    url = api.url.replace("//", "//me:url-password@") + "/pay?key=query-secret"
    callers = ("-H", "Authorization: Bearer alice-key", "--other-header", "Authorization: Bearer bob-key")
    for form in ((), ("--json",)):
        result = invoke(url, "-d", BODY, *callers, *form)
        assert result.exit_code == 1
        assert "***" in result.stdout
        assert not re.search("alice-key|bob-key|url-password|query-secret|cs_hidden", result.output)
    table = invoke(url, "-d", BODY, *callers)
    assert re.search(r"One key, another body +failed", table.stdout)
    assert re.search(r"Killed around the commit +skipped", table.stdout)
    assert "Fix: Store a fingerprint" in table.stdout
    assert "[5/12] Racing copies" in table.stderr


def test_writes_are_counted_and_bounded(serve, check, invoke):
    api = serve()
    report = check(api.url, "--max-writes", "12", effects=None)
    assert (report["exit_code"], report["writes_sent"], len(api.requests)) == (2, 12, 12)

    api = serve("optional_key", "any_key")
    announced = re.search(r"up to (\d+) of them", invoke(api.url, "-d", BODY).stderr)
    assert len(api.sql("SELECT 1 FROM payments")) <= int(announced[1])


def test_nothing_follows_a_redirect_or_a_page_to_another_origin(serve, check):
    api, other = serve("redirects"), serve()
    api.elsewhere = f"{other.url}/list"
    assert "redirects are not followed" in check(api.url)["error"]
    assert "another host" in check(api.url, effects="/pages-elsewhere")["error"]
    assert other.requests == []


def test_credentials_stay_with_their_origin(serve, check):
    api, other = serve(), serve()
    options = ("-H", "Authorization: Bearer alice-key", "--effects-header", "X-Reader: yes")
    check(api.url, "--effects", f"{other.url}/count", *options, effects=None, patience="50ms")
    assert {(headers["Authorization"], headers["X-Reader"]) for _, headers in other.requests} == {
        (None, "yes")
    }


def test_a_server_that_is_down_cannot_be_tested(check):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        report = check(f"http://127.0.0.1:{bound.getsockname()[1]}", effects=None)
    assert (report["exit_code"], report.named("passed")) == (2, set())
    assert "no answer" in report["error"]
