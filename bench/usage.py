"""CPU time and memory of a set of processes."""

import contextlib
import re
import time
from collections.abc import Callable
from pathlib import Path

import psutil

IDLE_WINDOW_SECONDS = 0.1
IDLE_CPU_SHARE = 0.15
IDLE_ATTEMPTS = 100


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """User and system time, with that of children that have ended, such as PostgreSQL's sessions."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def peak_rss_bytes(processes: list[psutil.Process]) -> int:
    """The sum of each process's peak since it started. Outside Linux, of their present sizes."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            if not psutil.LINUX:
                total += process.memory_info().rss
            elif peak := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                total += int(peak[1]) * 1024
    return total


def wait_until_idle(processes: Callable[[], list[psutil.Process]]) -> None:
    """Let the requests that a load left in flight finish. Gives up on a server that is never idle."""
    for _ in range(IDLE_ATTEMPTS):
        before = cpu_seconds(processes())
        time.sleep(IDLE_WINDOW_SECONDS)
        if cpu_seconds(processes()) - before < IDLE_WINDOW_SECONDS * IDLE_CPU_SHARE:
            return
