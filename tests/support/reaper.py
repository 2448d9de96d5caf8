"""Kills the servers that a test run leaves behind when the run itself is killed.

Reads `+PID` and `-PID` lines until its parent's end of the pipe closes.
"""

import contextlib
import sys

import psutil


def main() -> None:
    watched: dict[int, psutil.Process] = {}
    for line in sys.stdin:
        pid = int(line[1:])
        if line[0] == "+":
            with contextlib.suppress(psutil.Error):
                watched[pid] = psutil.Process(pid)  # psutil remembers it, so a reused id is never signalled
        else:
            watched.pop(pid, None)
    for parent in watched.values():
        with contextlib.suppress(psutil.Error):
            for process in [parent, *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()


if __name__ == "__main__":
    main()
