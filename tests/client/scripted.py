"""An HTTP server that misbehaves to order, and remembers what it was sent."""

import contextlib
import socket
import threading
import time
from typing import NamedTuple

import h11


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes
    at: float


def head(status, headers):
    lines = [f"HTTP/1.1 {status} Scripted", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def answer(status, headers=None, body=b"{}"):
    def act(server, connection):
        connection.sendall(head(status, {"Content-Length": len(body), **(headers or {})}) + body)
        return "keep alive"

    return act


def raw(data):
    return lambda server, connection: connection.sendall(data)


def cut(status=201, sent=b"{"):
    return raw(head(status, {"Content-Length": len(sent) + 100}) + sent)


def hang(sent=b""):
    def act(server, connection):
        connection.sendall(sent)
        server.stopping.wait(120)

    return act


def trickle(server, connection):
    connection.sendall(head(201, {"Content-Length": 10_000}))
    while not server.stopping.wait(0.05):
        connection.sendall(b" ")


lose = raw(b"")
REPLAYED = {"Idempotent-Replayed": "true"}


class ScriptedServer:
    """Does one step of its script per request, and repeats the last. A bare status is an answer."""

    def __init__(self, *, listening=True, tls=None):
        self.seen = []
        self.connections = []
        self.stopping = threading.Event()
        self._steps = [201]
        self._tls = tls
        self._threads = []
        # Bound from the start, so that the port is ours and refuses connections until `listen`.
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.getsockname()[1]}"
        if listening:
            self.listen()

    def script(self, *steps):
        self._steps = list(steps)

    @property
    def keys(self):
        return [seen.headers.get("idempotency-key") for seen in self.seen]

    def listen(self):
        self._listener.listen()
        self._start(self._accept)

    def refuse(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.refuse()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join(10)
        self._listener.close()

    def _start(self, target, *args):
        thread = threading.Thread(target=target, args=args, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self.connections.append(connection)
                self._start(self._serve, connection)

    def _serve(self, connection):
        with contextlib.suppress(OSError, h11.RemoteProtocolError), connection:
            if self._tls:
                connection = self._tls.wrap_socket(connection, server_side=True)
            with connection:
                while self._receive(connection):
                    step = self._steps.pop(0) if len(self._steps) > 1 else self._steps[0]
                    if not (answer(step) if isinstance(step, int) else step)(self, connection):
                        break

    def _receive(self, connection):
        parser, body = h11.Connection(h11.SERVER), bytearray()
        while True:
            match event := parser.next_event():
                case h11.Request():
                    request = event
                case h11.Data():
                    body += event.data
                case h11.EndOfMessage():
                    headers = {name.decode(): value.decode() for name, value in request.headers}
                    method, path = request.method.decode(), request.target.decode()
                    self.seen.append(Seen(method, path, headers, bytes(body), time.monotonic()))
                    return True
                case h11.ConnectionClosed():
                    return False
                case _:
                    parser.receive_data(connection.recv(2**16))
