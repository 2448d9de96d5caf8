"""--command: the checker starts, kills and restarts a real process."""

import shlex
import signal
import sys
from pathlib import Path

import pytest

from tests.check import api
from tests.support.processes import Process, accepts_connections, free_port, wait_until


def script(port, database, *traits):
    return shlex.join([sys.executable, "-S", api.__file__, str(port), str(database), *traits])


@pytest.fixture
def crash(check, tmp_path):
    def run(*traits, kills=16, database=tmp_path / "api.db", patience="3s"):
        port = free_port()
        options = ("--command", script(port, database, *traits), "--kills", str(kills))
        report = check(f"http://127.0.0.1:{port}", *options, patience=patience)
        assert not accepts_connections(port)
        return report

    return run


@pytest.mark.parametrize(
    ("traits", "kind"),
    [
        ("split_commit", "repeated effect"),
        ("split_commit leases", "repeated effect"),
        ("record_first", "missing effect"),
    ],
)
def test_a_split_commit_is_found_by_the_kills_alone(crash, tmp_path, traits, kind):
    for number in range(3):  # a pass is only a sample, and a busy machine spoils the aim
        report = crash(*traits.split(), kills=30, database=tmp_path / f"{number}.db")
        if report["exit_code"]:
            break
    assert (report["exit_code"], report.named("failed")) == (1, {"crash"}), report
    assert kind in report.trial("crash")["detail"]


@pytest.mark.parametrize(("traits", "kills"), [("conflicts", 16), ("mute live_balance", 12)])
def test_one_commit_passes(crash, traits, kills):
    report = crash(*traits.split(), kills=kills)
    assert (report["exit_code"], report.trial("crash")["verdict"]) == (0, "passed"), report
    assert report["not_seen"] == []


def test_a_lease_is_waited_out(crash):
    report = crash("leases", "slow", kills=4)
    assert (report["exit_code"], report.trial("crash")["verdict"]) == (0, "noted"), report


def test_a_stuck_key_is_no_pass(crash):
    report = crash("leases", "stuck", "slow", kills=4, patience="1s")
    assert report["exit_code"] == 2
    assert "--patience" in report.trial("crash")["detail"]


def test_a_server_that_keeps_nothing_is_not_accused(crash):
    report = crash(database=":memory:")
    assert report["exit_code"] == 2
    assert "must keep its data" in report.trial("crash")["detail"]


def test_a_server_that_is_already_there_is_left_alone(serve, check):
    running = serve()
    assert "already listens" in check(running.url, "--command", "true")["error"]
    assert running.requests == []


def test_a_command_that_fails_keeps_its_output_out_of_the_report(check):
    error = check(f"http://127.0.0.1:{free_port()}", "--command", "echo api-key-123; exit 3")["error"]
    assert "status 3" in error
    assert "api-key-123" not in error
    log = Path(error.rpartition(" is in ")[2])
    assert log.read_text() == "api-key-123\n"
    log.unlink()


def test_terminating_the_checker_stops_its_server(tmp_path):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    arguments = [url, "-d", '{"amount": 5}', "--effects", f"{url}/count"]
    arguments += ["--command", script(port, tmp_path / "api.db")]
    with Process([sys.executable, "-m", "onceward", "check", *arguments], ready=lambda: True) as checker:
        wait_until(lambda: "Learning" in checker.output)
        checker.signal(signal.SIGTERM)
        assert checker.wait() == 2
        assert not accepts_connections(port)
