"""The faults. Each is a method that does its harm and then repairs it."""

import contextlib
import random
import signal
import time
from email.utils import parsedate_to_datetime

import httpx

from tests.support.postgres import query

# How often each comes up, after every one has had a turn.
WEIGHTS = {
    "cut_before_commit": 25,
    "cut_after_commit": 30,
    "kill_worker": 10,
    "wrong_clock": 5,
    "freeze_worker": 12,
    "partition": 10,
    "crash_database": 2,
    "kill_primary": 2,
    "freeze_primary": 1,
    "lose_unreplicated_commits": 2,
}
_DAY_SECONDS = 86_400
_CANCEL_WAITS = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


def schedule(seed, count, kinds=tuple(WEIGHTS)):
    dice = random.Random(seed)
    first = dice.sample(kinds, min(count, len(kinds)))
    return first + dice.choices(kinds, [WEIGHTS[kind] for kind in kinds], k=count - len(first))


class Nemesis:
    def __init__(self, cluster, workers, seed):
        self._cluster, self._workers, self._dice = cluster, workers, random.Random(seed)

    def _worker(self, *, proxied=False):
        worker = self._dice.choice([each for each in self._workers if each.wires or not proxied])
        worker.process.wait_ready()
        return worker

    def _pause(self, longest_seconds):
        """Mostly short. One in eight outlasts the timeouts that the workers have for a silent server."""
        time.sleep(self._dice.uniform(0.1, longest_seconds) if self._dice.random() > 1 / 8 else 5.5)

    def cut_before_commit(self):
        self._cut(lambda wire: wire.cut_before(b"COMMIT\0"))

    def cut_after_commit(self):
        self._cut(lambda wire: wire.cut_after(b"COMMIT\0"))

    def _cut(self, arm):
        wire = self._worker(proxied=True).wires[self._cluster.primary()]
        for _ in range(3):  # one of them may hit a transaction that only read
            if not arm(wire).wait(60):
                raise TimeoutError("The worker has stopped committing.")

    def kill_worker(self):
        self._worker().restart()

    def wrong_clock(self):
        """It stays wrong until the worker is next killed. Most offsets are beyond the retention period."""
        days = self._dice.choice([-400, -2, -0.02, 0.02, 2, 400])
        worker = self._worker()
        worker.restart(clock_offset_seconds=round(days * _DAY_SECONDS))
        worker.process.wait_ready()
        its_time = httpx.get(worker.process.url, timeout=60, trust_env=False, verify=False).headers.get(
            "date"
        )
        assert not its_time or abs(parsedate_to_datetime(its_time).timestamp() - time.time()) > 1000

    def freeze_worker(self):
        process = self._worker().process
        process.freeze()
        self._pause(1)
        process.thaw()

    def partition(self):
        """When it ends, what was held up is either delivered late or lost."""
        wires = self._worker(proxied=True).wires.values()
        for wire in wires:
            wire.black_hole()
        self._pause(1)
        lost = self._dice.random() < 0.5
        for wire in wires:
            if lost:
                wire.cut()
            wire.heal()

    def crash_database(self):
        self._settled_primary().crash_postgres()
        self._cluster.primary()

    def kill_primary(self):
        old = self._settled_primary()
        old.crash()
        self._replace(old)

    def freeze_primary(self):
        """It wakes up still believing that it is the primary."""
        old = self._settled_primary()
        old.freeze()
        self._cluster.fail_over(old)
        time.sleep(self._dice.uniform(2, 5))
        old.thaw()

    def lose_unreplicated_commits(self):
        """Replication stalls, the waits for it are cancelled, and the primary dies with those commits."""
        old = self._settled_primary()
        pids = {pid for (pid,) in query(old.url, "SELECT pid FROM pg_stat_replication")}
        senders = [process for process in old.postgres() if process.pid in pids]
        with contextlib.ExitStack() as stack:
            stack.callback(old.crash)
            # Patroni would publish the standbys' lag, or begin to swap them, and then promote neither.
            old.process.freeze()
            for sender in senders:
                sender.send_signal(signal.SIGSTOP)
                stack.callback(sender.kill)
            stack.callback(old.process.kill)
            for _ in range(40):
                query(old.url, _CANCEL_WAITS)
                time.sleep(0.03)
        self._replace(old)

    def _settled_primary(self):
        self._cluster.heal()
        return self._cluster.primary()

    def _replace(self, old):
        self._cluster.fail_over(old)
        old.process.start(wait=False)
