"""Where events arrive: a receiver of webhooks on loopback, and RabbitMQ's queues."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import kombu

from tests.support.processes import HOST, free_port

OK = b"HTTP/1.1 204 No Content\r\n\r\n"


def answer(status, *headers, body=b""):
    lines = [f"HTTP/1.1 {status} X", *headers, f"Content-Length: {len(body)}", "", ""]
    return "\r\n".join(lines).encode() + body


def depth(url, queue):
    """The messages that are ready, and the consumers."""
    with kombu.Connection(url) as connection:
        return tuple(connection.channel().queue_declare(queue, passive=True))[1:]


class Received(NamedTuple):
    path: str
    headers: dict
    body: bytes
    port: int


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Received(self.path, headers, body, self.client_address[1])
        self.server.received.append(request)
        raw = self.server.answer(request)
        self.close_connection = not raw.startswith(b"HTTP/1.1")
        self.wfile.write(raw)


class HttpReceiver(ThreadingHTTPServer):
    """`answer(request)` gives the bytes to send back. Unless they are HTTP/1.1, it then hangs up."""

    request_queue_size = 256

    def __init__(self, answer=lambda request: OK, port=None, tls=None):
        super().__init__((HOST, port or free_port()), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://{HOST}:{self.server_port}"
        self.answer, self.received = answer, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # senders hang up on purpose

    def __exit__(self, *raised):
        self.shutdown()
        self.server_close()
