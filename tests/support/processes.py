"""Server processes that a test can start, freeze, kill and restart, and that never outlive it."""

import atexit
import contextlib
import functools
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import httpx
import psutil

from tests.support.programs import ROOT

HOST = "127.0.0.1"
# Below the ephemeral range, so no outgoing connection takes a port while its server restarts.
PORTS = range(12_000, 32_000)
MAX_RESERVED_PORTS = 128  # the latest ones; a process may have as few as 256 descriptors
START_TIMEOUT_SECONDS = 120
STOP_TIMEOUT_SECONDS = 30

_reservations: deque[socket.socket] = deque()


def free_port() -> int:
    """A loopback port that is free now, and that no other test on this machine is given.

    Its UDP twin stays bound as the reservation. That holds across pytest's workers, their children and other
    runs, while a server is slow to start or is down, and it ends with this process.
    """
    while len(_reservations) >= MAX_RESERVED_PORTS:
        _reservations.popleft().close()
    for port in random.SystemRandom().sample(PORTS, min(len(PORTS), 1000)):
        with contextlib.ExitStack() as undo, socket.socket() as probe, contextlib.suppress(OSError):
            reservation = undo.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            reservation.bind((HOST, port))
            probe.bind((HOST, port))
            undo.pop_all()
            _reservations.append(reservation)
            return port
    raise OSError("No loopback port is free")


@atexit.register
def _release_ports() -> None:
    while _reservations:
        _reservations.pop().close()


def wait_until[T](
    condition: Callable[[], T], *, timeout_seconds: float = 30, what: str = "the condition to hold"
) -> T:
    """Poll until `condition()` is true, and return its value. Blocks: async tests call it in a thread."""
    deadline = time.monotonic() + timeout_seconds
    pause_seconds = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout_seconds} s for {what}")
        time.sleep(pause_seconds)
        pause_seconds = min(pause_seconds * 1.5, 0.1)
    return value


def accepts_connections(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0


def answers_http(url: str) -> bool:
    """True for any status: gunicorn accepts connections before a worker has loaded the application."""
    try:
        httpx.get(url, timeout=2, trust_env=False, verify=False)
    except httpx.TransportError:
        return False
    return True


class Process:
    """A command and its children. As a context manager it is started, ready, and killed at the end.

    `{port}` in an argument becomes `self.port`. The process is ready when `ready()` is true; by default,
    when the port answers HTTP. Pass `ready=lambda: True` for a worker that listens on nothing.
    """

    def __init__(
        self,
        command: Sequence[object],
        *,
        port: int | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path = ROOT,
        ready: Callable[[], object] | None = None,
        user: str | None = None,
    ) -> None:
        self.port = port or free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.command = [str(argument).replace("{port}", str(self.port)) for argument in command]
        self.env = dict(env or {})  # read at each start, so a test can change it before a restart
        self._cwd = cwd
        self._user = user
        self._ready = ready or (lambda: answers_http(f"{self.url}/health"))
        self._popen: subprocess.Popen[bytes] | None = None
        self._log: Path | None = None
        self._last_output = ""
        self._watched = False

    def __enter__(self) -> Self:
        try:
            return self if self.running else self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        assert self._popen, "never started"
        return self._popen.pid

    @property
    def running(self) -> bool:
        return self._popen is not None and self._popen.poll() is None

    @property
    def output(self) -> str:
        """Standard output and error, of every run so far."""
        return self._log.read_text(errors="replace") if self._log else self._last_output

    def family(self) -> list[psutil.Process]:
        """The process, followed by its descendants."""
        if self.running:
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(self.pid)
                return [parent, *parent.children(recursive=True)]
        return []

    def start(self, *, wait: bool = True) -> Self:
        assert not self.running, "already running"
        self.kill()  # children of a run that ended by itself may still hold the port
        if not self._log:
            descriptor, name = tempfile.mkstemp(prefix="onceward-", suffix=".log")
            os.close(descriptor)
            self._log = Path(name)
        search_path = [self.env.get("PYTHONPATH"), os.environ.get("PYTHONPATH"), str(ROOT)]
        env = {**os.environ, "PYTHONUNBUFFERED": "1", **self.env}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        with self._log.open("ab") as log:
            self._popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=env,
                cwd=self._cwd,
                user=self._user,
                start_new_session=True,
            )
        self._watched = True
        _tell_reaper(f"+{self.pid}")
        if wait:
            self.wait_ready()
        return self

    def wait_ready(self) -> None:
        def ready() -> object:
            if self._ready():
                return True
            if not self.running:
                raise RuntimeError(f"{self.command} exited with status {self.wait()}")
            return False

        try:
            wait_until(ready, timeout_seconds=START_TIMEOUT_SECONDS, what=f"{self.command} to be ready")
        except BaseException as error:
            self.kill()
            error.add_note(self.output[-8000:])
            raise

    def wait(self, *, timeout_seconds: float = STOP_TIMEOUT_SECONDS) -> int:
        """Wait for the process to end, and return its exit status."""
        assert self._popen, "never started"
        return self._popen.wait(timeout_seconds)

    def signal(self, number: int) -> None:
        """Signal the first process alone, without waiting."""
        assert self._popen, "never started"
        self._popen.send_signal(number)

    def terminate(self) -> int:
        """SIGTERM, then wait for the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def spawned(self) -> list[psutil.Process]:
        """The workers that multiprocessing has started, and that are still there."""
        workers = []
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "spawn_main" in " ".join(process.cmdline()):
                    workers.append(process)
        return workers

    def freeze(self) -> None:
        """SIGSTOP for the whole family. Their sockets stay open."""
        family = self.family()
        signal_each(family, signal.SIGSTOP)
        wait_until(lambda: all(_is_halted(process) for process in family), what="the processes to stop")

    def thaw(self) -> None:
        """SIGCONT for the whole family."""
        signal_each(reversed(self.family()), signal.SIGCONT)

    def kill(self) -> None:
        """SIGKILL for the whole family. Returns when they are gone."""
        if not self._watched:
            return
        family = self.family()
        # The group also holds the orphans of a parent that has died, unless its id has gone to another.
        if hasattr(os, "killpg") and (self.running or not psutil.pid_exists(self.pid)):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.wait()
        wait_until(lambda: all(_is_dead(process) for process in family), what="the processes to die")
        self._watched = False
        _tell_reaper(f"-{self.pid}")

    def restart(self) -> Self:
        """Kill it if it still runs, and start it again on the same port."""
        self.kill()
        return self.start()

    def close(self) -> None:
        self.kill()
        if self._log:
            self._last_output = self.output
            self._log.unlink()
            self._log = None


def uvicorn(app: str, *options: object, **process_options) -> Process:
    """An ASGI application such as `tests.web.apps:app`, not yet started."""
    listen = ["--host", HOST, "--port", "{port}", "--no-access-log"]
    return Process([sys.executable, "-m", "uvicorn", app, *listen, *options], **process_options)


def gunicorn(app: str, *options: object, **process_options) -> Process:
    """A WSGI application, not yet started."""
    listen = ["--bind", f"{HOST}:{{port}}", "--no-control-socket"]
    return Process([sys.executable, "-m", "gunicorn", app, *listen, *options], **process_options)


def onceward_serve(*options: object, **process_options) -> Process:
    """The transfer service, not yet started."""
    command = [sys.executable, "-m", "onceward", "serve", "--port", "{port}", *options]
    return Process(command, **process_options)


def signal_each(processes: Iterable[psutil.Process], number: int) -> None:
    """Passes over those that have gone."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _is_dead(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _is_halted(process: psutil.Process) -> bool:
    try:
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


@functools.cache
def _reaper() -> subprocess.Popen[bytes]:
    reaper = subprocess.Popen(
        [sys.executable, "-m", "tests.support.reaper"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        cwd=ROOT,
        start_new_session=True,
    )
    atexit.register(_dismiss, reaper)
    return reaper


def _dismiss(reaper: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        reaper.communicate(timeout=5)


def _tell_reaper(line: str) -> None:
    pipe = _reaper().stdin
    assert pipe
    pipe.write(f"{line}\n".encode())
