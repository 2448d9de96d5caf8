"""Lets servers that are all under load take turns, each frozen while another runs.

A shared host's speed can halve from one second to the next. In turns much shorter than that, it is the same
for all of them.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import psutil

T = TypeVar("T")

SLICE_SECONDS = 0.1  # long beside the time that caches take to fill again


def in_slices(servers: Sequence[list[psutil.Process]], loads: Sequence[Callable[[], T]]) -> list[T]:
    """Run all the loads at once, and give each server an equal share of that time."""
    with ThreadPoolExecutor(len(loads)) as threads:
        try:
            _each(itertools.chain(*servers), psutil.Process.suspend)
            pending = running = [threads.submit(load) for load in loads]
            turns = itertools.cycle(servers)
            while pending:
                _each(server := next(turns), psutil.Process.resume)
                pending = wait(running, SLICE_SECONDS).not_done
                _each(server, psutil.Process.suspend)
        finally:
            _each(itertools.chain(*servers), psutil.Process.resume)
    return [each.result() for each in running]


def _each(processes: Iterable[psutil.Process], action: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # its load will say so
            action(process)
