"""A TCP proxy on loopback that fails on request, for any protocol that is not encrypted."""

import contextlib
import socket
import threading
import time
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from tests.support.processes import HOST, free_port

CHUNK_BYTES = 65_536
TIMEOUT_SECONDS = 10


@dataclass
class _Trap:
    marker: bytes
    forward: bool
    skip: int
    sprung: threading.Event = field(default_factory=threading.Event)


class _Link:
    """One client's connection and its counterpart to the server."""

    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.client = client
        self.server = server
        self.cut_at_answer: _Trap | None = None
        self.is_cut = False

    def cut(self) -> None:
        self.is_cut = True
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Stands in front of the server at `url`; `self.url` is the same URL through the proxy.

    `delay_seconds` holds each chunk back, in both directions. `client_chunks` counts what clients have
    sent, which for a database driver is its round trips.
    """

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._target = (parts.hostname, parts.port)
        self.port = free_port()
        credentials, at, _ = parts.netloc.rpartition("@")
        self.url = parts._replace(netloc=f"{credentials}{at}{HOST}:{self.port}").geturl()
        self.delay_seconds = 0.0
        self.client_chunks = 0
        self._changed = threading.Condition()
        self._black_hole = False
        self._traps: list[_Trap] = []
        self._links: dict[_Link, threading.Thread] = {}
        self._acceptor: threading.Thread | None = None
        self._stopping = False

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:
        """Listen, on the same port each time."""
        if not self._acceptor:
            self._stopping = False
            listener = socket.create_server((HOST, self.port), backlog=1024)
            listener.settimeout(0.05)  # closing a socket does not wake accept() on every system
            self._acceptor = threading.Thread(target=self._accept, args=[listener], daemon=True)
            self._acceptor.start()

    def stop(self) -> None:
        """Cut every connection and refuse new ones."""
        if self._acceptor:
            self._stopping = True
            self._acceptor.join(TIMEOUT_SECONDS)
            self._acceptor = None
        self.cut()

    def cut(self) -> None:
        """Close every open connection. New ones are still accepted."""
        with self._changed:
            links = dict(self._links)
            for link in links:
                link.cut()
            self._changed.notify_all()
        for thread in links.values():
            thread.join(TIMEOUT_SECONDS)

    def black_hole(self) -> None:
        """A partition: neither bytes nor a close get through, on old and new connections, until `heal()`."""
        with self._changed:
            self._black_hole = True

    def heal(self) -> None:
        """End a black hole, delivering what it held, and drop the delay and any pending cut."""
        with self._changed:
            self._black_hole = False
            self.delay_seconds = 0.0
            self._traps.clear()
            self._changed.notify_all()

    def cut_before(self, marker: bytes, *, skip: int = 0) -> threading.Event:
        """Cut the next connection whose client sends `marker`; the server never sees that chunk.

        The first `skip` such chunks pass. The event is set when the cut is made.
        """
        return self._arm(_Trap(marker, forward=False, skip=skip))

    def cut_after(self, marker: bytes, *, skip: int = 0) -> threading.Event:
        """Like `cut_before`, but the server gets the chunk, and the cut takes the place of its answer."""
        return self._arm(_Trap(marker, forward=True, skip=skip))

    def _arm(self, trap: _Trap) -> threading.Event:
        with self._changed:
            self._traps.append(trap)
        return trap.sprung

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while not self._stopping:
                try:
                    client, _ = listener.accept()
                except TimeoutError, ConnectionError:
                    continue
                try:
                    server = socket.create_connection(self._target, TIMEOUT_SECONDS)
                except OSError:
                    client.close()
                    continue
                link = _Link(client, server)
                with self._changed:
                    self._links[link] = threading.Thread(target=self._serve, args=[link], daemon=True)
                    self._links[link].start()

    def _serve(self, link: _Link) -> None:
        with link.client, link.server:
            for end in (link.client, link.server):
                end.settimeout(None)
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=self._pump, args=[link, link.server, link.client], daemon=True)
            answers.start()
            self._pump(link, link.client, link.server)
            answers.join()
            with self._changed:
                del self._links[link]

    def _pump(self, link: _Link, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while chunk := source.recv(CHUNK_BYTES):
                self._wait_for_passage(link)
                trap = self._inspect(link, chunk) if source is link.client else link.cut_at_answer
                if trap:
                    trap.sprung.set()
                    break
                if self.delay_seconds:
                    time.sleep(self.delay_seconds)
                sink.sendall(chunk)
        self._wait_for_passage(link)
        link.cut()

    def _wait_for_passage(self, link: _Link) -> None:
        with self._changed:
            self._changed.wait_for(lambda: link.is_cut or not self._black_hole)

    def _inspect(self, link: _Link, chunk: bytes) -> _Trap | None:
        """The trap, if any, that cuts the link in place of forwarding this chunk from the client."""
        with self._changed:
            self.client_chunks += 1
            trap = next((trap for trap in self._traps if trap.marker in chunk), None)
            if not trap:
                return None
            if trap.skip:
                trap.skip -= 1
                return None
            self._traps.remove(trap)
            if trap.forward:
                link.cut_at_answer = trap
                return None
            return trap
