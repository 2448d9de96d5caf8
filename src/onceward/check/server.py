"""The server that --command starts. Only its own process group is ever signalled."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress

import httpx

from onceward.check.report import CannotTell

_START_SECONDS = 60.0
_STOP_SECONDS = 5.0
_POLL_SECONDS = 0.02


class Server:
    def __init__(self, command: str, url: httpx.URL) -> None:
        self._command = command
        self._address = (url.host, url.port or (443 if url.scheme == "https" else 80))
        self._process: subprocess.Popen[bytes] | None = None
        # Servers print credentials, so their output goes to a private file, kept only if it is needed.
        self._log, self._log_path = tempfile.mkstemp(prefix="onceward-check-", suffix=".log")
        self._keep_log = False

    def start(self) -> None:
        if self._listening():
            raise CannotTell(
                "something already listens at the URL; stop it, so that --command can start its own"
            )
        self._process = subprocess.Popen(
            self._command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        deadline = time.monotonic() + _START_SECONDS
        while not self._listening():
            if (status := self._process.poll()) is not None:
                raise self._failure(
                    f"exited with status {status}, but must keep the server in the foreground"
                )
            if time.monotonic() > deadline:
                raise self._failure(f"did not listen at the URL within {_START_SECONDS:.0f} s")
            time.sleep(_POLL_SECONDS)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def restart(self) -> None:
        self._reap()
        deadline = time.monotonic() + _STOP_SECONDS
        while self._listening():
            if time.monotonic() > deadline:
                raise CannotTell(
                    "the server outlived the kill; --command must run it as a child, not a container"
                )
            time.sleep(_POLL_SECONDS)
        self.start()

    def close(self) -> None:
        self._signal(signal.SIGTERM)
        deadline = time.monotonic() + _STOP_SECONDS
        while self._process and self._listening() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self._reap()
        os.close(self._log)
        if not self._keep_log:
            os.unlink(self._log_path)

    def _reap(self) -> None:
        self.kill()
        if self._process:
            self._process.wait()
        self._process = None

    def _signal(self, number: int) -> None:
        if self._process:
            # macOS answers EPERM for a group whose members are all dead.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _listening(self) -> bool:
        try:
            with socket.create_connection(self._address, timeout=1):
                return True
        except OSError:
            return False

    def _failure(self, what: str) -> CannotTell:
        self._keep_log = True
        return CannotTell(f"--command {what}; its output is in {self._log_path}")
