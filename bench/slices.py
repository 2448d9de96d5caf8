"""Lets servers that are all under load take turns, each frozen while another runs.

A shared host's speed can halve from one second to the next. In turns much shorter than that, it is the same
for all of them.
"""

import itertools
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import psutil

from tests.support.processes import signal_each

SLICE_SECONDS = 0.1  # long beside the time that caches take to fill again


def in_slices[T](servers: Sequence[list[psutil.Process]], loads: Sequence[Callable[[], T]]) -> list[T]:
    """Run all the loads at once, and give each server an equal share of that time."""
    with ThreadPoolExecutor(len(loads)) as threads:
        try:
            signal_each(itertools.chain(*servers), signal.SIGSTOP)
            pending = running = [threads.submit(load) for load in loads]
            turns = itertools.cycle(servers)
            while pending:
                signal_each(server := next(turns), signal.SIGCONT)
                pending = wait(running, SLICE_SECONDS).not_done
                signal_each(server, signal.SIGSTOP)
        finally:
            signal_each(itertools.chain(*servers), signal.SIGCONT)
    return [each.result() for each in running]
