"""The service's bounds on connections, made small."""

import select
import socket
import sys
from contextlib import ExitStack, closing, suppress

import httpx

from tests.ledger.served import problem
from tests.support.processes import HOST, Process, wait_until

REQUEST = b"GET /openapi.json HTTP/1.1\r\nHost: test\r\n\r\n"


def service(db, setting):
    code = f"from onceward.cli import main; from onceward.ledger import server, wire; {setting}; main()"
    return Process([sys.executable, "-c", code, "serve", "--port", "{port}", "--db", db])


def connect(server):
    return closing(socket.create_connection((HOST, server.port), timeout=60))


def test_a_connection_past_the_bound_gets_503_until_another_closes(spawn, sqlite_url):
    server = spawn(service(sqlite_url, "wire.MAX_CONNECTIONS = 2"))

    def health():
        return httpx.get(f"{server.url}/health", timeout=60, trust_env=False)

    with connect(server), connect(server):
        refusal = health()
    assert "Too many connections" in problem(refusal, 503, "unavailable")
    assert int(refusal.headers["retry-after"]) > 0
    wait_until(lambda: health().status_code == 200)


def test_clients_that_fall_silent_before_a_request_is_whole_are_dropped(spawn, sqlite_url):
    server = spawn(service(sqlite_url, "server._KEEP_ALIVE_S = 2"))
    with connect(server) as mute, connect(server) as halting:
        halting.sendall(REQUEST[:20])
        assert mute.recv(1) == halting.recv(1) == b""


def test_past_the_bound_slow_readers_are_cut(spawn, sqlite_url):
    server = spawn(service(sqlite_url, "wire.MAX_SLOW_READERS = 2"))
    ended = select.poll()
    with ExitStack() as stack:
        readers = [stack.enter_context(connect(server)) for _ in range(5)]
        for reader in readers:
            reader.sendall(REQUEST * 1000)  # more answers than the kernel will buffer
            ended.register(reader, select.POLLHUP | select.POLLERR)

        def cut():
            for reader in readers:
                with suppress(OSError):
                    reader.send(b"\r\n")  # which a closed socket answers with a reset
            return len(ended.poll(0))

        wait_until(lambda: cut() == 3, timeout_seconds=60)
        assert httpx.get(f"{server.url}/health", timeout=60, trust_env=False).status_code == 200
        assert cut() == 3
    assert "Traceback" not in server.output
