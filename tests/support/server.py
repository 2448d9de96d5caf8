"""What every throwaway server shares: a port, a temporary folder, and a process that is cleaned up."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from tests.support.processes import START_TIMEOUT_SECONDS, Process, free_port
from tests.support.programs import IS_ROOT

# Several servers refuse to run as root.
SERVER_USER = "nobody" if IS_ROOT else None


class Server:
    """As a context manager it is started, and then removed with its data.

    A subclass sets `url` and `process`, and says in `answers` when it is ready.
    """

    url: str
    process: Process

    def __init__(self) -> None:
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix=f"onceward-{type(self).__name__.lower()}-"))
        self._initialised = False
        if SERVER_USER:
            shutil.chown(self.folder, SERVER_USER)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def answers(self) -> bool:
        raise NotImplementedError

    def initialise(self) -> None:
        """Prepare the folder, before the first start."""

    def start(self) -> None:
        """Start it unless it runs, and wait until it answers."""
        if not self._initialised:
            self.initialise()
            self._initialised = True
        if not self.process.running:
            self.process.start()

    def stop(self) -> None:
        """Shut down cleanly, ending every session."""
        self.shut_down(signal.SIGTERM)

    def crash(self) -> None:
        """Stop at once, so that the next start has to recover."""
        self.process.kill()

    def restart(self) -> None:
        self.stop()
        self.start()

    def close(self) -> None:
        try:
            self.crash()
        finally:
            self.process.close()
            shutil.rmtree(self.folder, ignore_errors=True)

    def shut_down(self, signal_number: int) -> None:
        if self.process.running:
            self.process.thaw()
            self.process.signal(signal_number)
            self.process.wait()

    def make_process(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> Process:
        return Process(
            command, port=self.port, env=env, cwd=self.folder, ready=self.answers, user=SERVER_USER
        )

    def run_tool(self, command: Sequence[object]) -> None:
        """Run a set-up program as the server's user."""
        done = subprocess.run(
            [str(argument) for argument in command],
            cwd=self.folder,
            user=SERVER_USER,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=START_TIMEOUT_SECONDS,
        )
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{done.stdout}")

    def write_file(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.write_text(text)
        os.chmod(path, 0o644)  # readable by the server's user under any umask
        return path
