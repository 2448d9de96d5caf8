"""Ends waits on a database server that has gone silent, by shutting the connection's socket down.

A sync driver cannot be interrupted any other way, and keepalives do not help: a frozen server's kernel still
answers them. Onceward's own statements have a deadline. The application's may take as long as they like, so
for a slow transaction the server is pinged on a new connection, and only its silence ends the wait.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from onceward.core.ports import Link

TICK_S = 0.2
_SLOW_S = 1.5  # a transaction that has lasted this long gets its server pinged, this often
_SILENT_S = 3.0
_FORGET_S = 4.0  # soon after the verdict, because the address may come to lead to a new primary


class Watchdog:
    """One thread for the process. A transaction pays for two changes to a dictionary."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._links: dict[Link, tuple[float, bytes]] = {}
        self._unanswered_since_s: dict[Any, float] = {}  # by address
        self._unstarted = threading.Lock()

    def watch(self, link: Link, ping: bytes) -> None:
        """`ping` is a message that the server answers before authentication, or empty if it has none."""
        self._links[link] = (time.monotonic(), ping)
        if not self._unstarted.locked() and self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._patrol, name="onceward-watchdog", daemon=True).start()

    def unwatch(self, link: Link) -> None:
        """Call it before the connection goes back to its pool."""
        self._links.pop(link, None)

    def _patrol(self) -> None:
        pinged_at_s = 0.0
        while True:
            time.sleep(TICK_S)
            now_s = time.monotonic()
            for link, (since_s, ping) in self._links.copy().items():
                slow = bool(ping) and now_s - since_s > _SLOW_S
                due = slow and (pinged_at_s == now_s or now_s - pinged_at_s > _SLOW_S)
                if due:
                    pinged_at_s = now_s
                if due or self._unanswered_since_s or now_s > link.deadline_s:
                    with suppress(Exception):  # each driver has its own error for a closed connection
                        self._examine(link, ping if due else b"", now_s)

    def _examine(self, link: Link, ping: bytes, now_s: float) -> None:
        descriptor = link.fileno()
        if descriptor is None:
            return
        with socket.socket(fileno=socket.dup(descriptor)) as copy:
            if link.fileno() != descriptor:  # it was closed meanwhile, so the copy may be another's
                return
            address = copy.getpeername()
            silent_s = now_s - self._unanswered_since_s.get(address, now_s)
            if (silent_s > _SILENT_S or now_s > link.deadline_s) and link in self._links:
                self.unwatch(link)
                link.cut = True
                copy.shutdown(socket.SHUT_RDWR)
            elif ping and address not in self._unanswered_since_s:
                self._unanswered_since_s[address] = now_s
                arguments = (copy.family, address, ping)
                threading.Thread(target=self._ping, args=arguments, name="onceward-ping", daemon=True).start()

    def _ping(self, family: int, address: Any, ping: bytes) -> None:
        """A refusal counts as an answer: a machine that gives one would also reset a dead connection."""
        with suppress(OSError), socket.socket(family) as probe:
            probe.settimeout(_FORGET_S)
            probe.connect(address)
            probe.sendall(ping)
            probe.recv(1)
        del self._unanswered_since_s[address]


WATCHDOG = Watchdog()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WATCHDOG.reset)
