"""Runs the application under uvicorn, in one process or several."""

import gc
import multiprocessing
import signal
import socket
import threading
from functools import partial

import uvicorn
from uvicorn.config import LOGGING_CONFIG
from uvicorn.supervisors import Multiprocess

from onceward.ledger.app import App
from onceward.ledger.settings import Settings
from onceward.ledger.tally import Tally
from onceward.ledger.wire import Protocol

_BACKLOG = 2048
# Longer than a load balancer's usual 60 s, so that it never sends on a connection that is closing.
_KEEP_ALIVE_S = 75
_LOGGING = {
    **LOGGING_CONFIG,
    "loggers": {**LOGGING_CONFIG["loggers"], "onceward": {"handlers": ["default"], "level": "INFO"}},
}


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(settings: Settings, listener: socket.socket, workers: int) -> None:
    """Until SIGTERM or SIGINT, and then until the requests in flight are answered."""
    config = uvicorn.Config(
        partial(_start_worker, settings, Tally() if workers > 1 else None),
        factory=True,
        workers=workers,
        http=Protocol,
        ws="none",
        lifespan="on",
        backlog=_BACKLOG,
        log_config=_LOGGING,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=round(settings.deadline_s) + 5,
        timeout_worker_healthcheck=30,
    )
    if workers > 1:
        _Supervisor(config, [listener]).run()
        return
    server = uvicorn.Server(config)
    # uvicorn raises the signal again when it has finished, which would make a clean stop look like a crash.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    server.run([listener])


class _Supervisor(Multiprocess):
    def terminate_all(self) -> None:
        # Or new clients would wait on a port that no worker serves, instead of going elsewhere at once.
        for listener in self.sockets:
            listener.close()
        super().terminate_all()


def _start_worker(settings: Settings, tally: Tally | None) -> App:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    app = App(settings, tally)
    # Requests in flight are thousands of short-lived objects, which the default would scan again and again.
    gc.freeze()
    gc.set_threshold(20_000)
    return app


def _stop_with_parent() -> None:
    """An orphan would keep the port from the server that replaces it."""
    if parent := multiprocessing.parent_process():
        parent.join()
        signal.raise_signal(signal.SIGTERM)
