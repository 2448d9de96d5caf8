"""Kills the server around its commit, to find an effect and a key's record that commit apart.

The gap between two commits may be well under a millisecond, so kills at random would mostly miss it.
Two kinds take turns instead:

- An aimed kill cuts off one request. After the restart the count shows whether its effect had committed,
  and the next aim moves earlier or later by a shrinking step. The kills close in on the commit, and the
  gap lies right beside it.
- A burst sends several operations at once, and kills when the first answers arrive. The others are then
  queued around their own commits, which makes the gap wider and gives it several chances.

Keys that the dead server left busy are retried together, so its lease is waited out twice at most.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from functools import partial

from onceward.check.report import CannotTell, NotApplicable
from onceward.check.session import Operation, Session
from onceward.check.wire import Answer

BURST_SIZE = 6
_GOLDEN_RATIO = 0.618  # Its multiples spread evenly over [0, 1), however many are taken.
_SMALLEST_STEP = 0.03
_GATHER_SECONDS = 2.0

Sent = list[tuple[Operation, Answer]]


def operations_for(kills: int) -> int:
    return sum(1 + (BURST_SIZE if _is_burst(index) else 1) for index in range(kills))


def _is_burst(index: int) -> bool:
    return index % 2 == 1


def _together[T](send: Callable[[Operation], T], operations: list[Operation]) -> list[T]:
    """Side by side, since a server may hold each retry of a busy key for many seconds."""
    with ThreadPoolExecutor(BURST_SIZE + 1) as pool:
        return list(pool.map(send, operations))


def crash(session: Session) -> str:
    if session.server is None:
        raise NotApplicable("needs --command")
    return _Crashes(session).run()


class _Crashes:
    def __init__(self, session: Session) -> None:
        assert session.server and session.effects
        self.session, self.server, self.effects = session, session.server, session.effects
        self.aim, self.aim_step = 0.5, 0.25  # As fractions of the time that an answer takes.
        self.busy: list[Operation] = []
        self.owed = Decimal(0)  # Effects that the busy keys have yet to show.
        self.cut_off = 0
        self.kept_busy = False

    def run(self) -> str:
        kills = self.session.options.kills
        waited = False
        for index in range(kills):
            self.session.progress(f"  kill {index + 1} of {kills}")
            self.session.notes.evidence.clear()
            self._round(index)
            # A key that is busy although its effect has committed is what the kills were looking for.
            if self.owed < len(self.busy) and not waited:
                waited = True
                self._finish_busy()
        self._finish_busy()
        if not self.cut_off:
            raise CannotTell("every request was answered before the kill; raise --kills")
        return f"{kills} kills cut off {self.cut_off} requests; each took effect once"

    def _round(self, index: int) -> None:
        session = self.session
        # A server that has just started is slow, which would spoil the aim.
        warm_up = session.operation()
        warmed = session.perform(warm_up, "request before the kill")
        self._account(1, "one request")
        if index == 0:
            sent = self._kill_on_answer(size=1, answers=1, delay_seconds=0)
        elif _is_burst(index):
            delay_seconds = (
                (index // 2 * _GOLDEN_RATIO) % 1 * session.latency_seconds if index % 4 == 3 else 0
            )
            sent = self._kill_on_answer(
                size=BURST_SIZE, answers=1 + index // 4 % 3, delay_seconds=delay_seconds
            )
        else:
            sent = self._kill_after(self.aim * session.latency_seconds)
        self.server.restart()

        committed = (self.effects.read() - self.effects.value) / session.step
        if committed < 0:
            raise CannotTell("the --effects count fell back at the restart; the server must keep its data")
        session.notes.evidence.append(
            f"killed and restarted; {committed:.0f} of {len(sent)} had taken effect"
        )
        if index and not _is_burst(index):
            self.aim = max(0, self.aim + (-self.aim_step if committed else self.aim_step))
            self.aim_step = max(self.aim_step / 2, _SMALLEST_STEP)
        self.cut_off += sum(answer.status is None for _, answer in sent)
        self._retry([*sent, (warm_up, warmed)], new=len(sent))

    def _kill_after(self, delay_seconds: float) -> Sent:
        operation = self.session.operation()
        label = f"request, killed after {delay_seconds * 1000:.1f} ms"
        return [(operation, self.session.send(operation, label, sent=partial(self._kill, delay_seconds)))]

    def _kill_on_answer(self, *, size: int, answers: int, delay_seconds: float) -> Sent:
        gate = threading.Barrier(size, timeout=_GATHER_SECONDS)
        spared = threading.Semaphore(answers - 1)

        def gather() -> None:
            with suppress(threading.BrokenBarrierError):
                gate.wait()

        def on_answer() -> None:
            if not spared.acquire(blocking=False):
                self._kill(delay_seconds)

        def send(operation: Operation) -> tuple[Operation, Answer]:
            return operation, self.session.send(operation, "request", connected=gather, answered=on_answer)

        return _together(send, [self.session.operation() for _ in range(size)])

    def _kill(self, delay_seconds: float) -> None:
        if delay_seconds:
            time.sleep(delay_seconds)
        self.server.kill()

    def _retry(self, sent: Sent, *, new: int) -> None:
        session = self.session
        retries = _together(partial(session.send, label="retry"), [operation for operation, _ in sent])
        unsettled = [
            operation
            for (operation, first), retry in zip(sent, retries, strict=True)
            if not retry.ok and not (first.ok and session.refuses_retries)
        ]
        self.busy += unsettled
        self.kept_busy |= any(retry.in_flight for retry in retries) and not session.refuses_retries
        self._account(
            new, f"{new} operations, retried after a kill," if new > 1 else "a request retried after a kill"
        )
        for (_, first), retry in zip(sent, retries, strict=True):
            if retry.ok:
                session.judge_replay(first, retry)

    def _account(self, new: int, subject: str) -> None:
        """Each new operation must have one effect by now, but that of a busy key may come at any time."""
        self.owed += new
        most, least = int(self.owed), max(0, int(self.owed) - len(self.busy))
        counted = self.session.count(least, patient=True)
        assert counted is not None
        if not least <= counted <= most:
            self.session.judge_count(counted, most if counted > most else least, subject)
        self.owed -= counted

    def _finish_busy(self) -> None:
        if not self.busy:
            return
        session = self.session
        patience_seconds = session.options.patience_seconds
        label = "retry of a key left busy by a kill"
        # The newest key has the longest lease left, so the others are free once it is.
        retries = [session.retry(self.busy[-1], label, busy_seconds=patience_seconds)]
        retry_once = partial(session.send, label=label)
        retries += _together(
            partial(session.retry, label=label) if retries[0].ok else retry_once, self.busy[:-1]
        )
        stuck = [retry for retry in retries if not retry.ok]
        owed = int(self.owed)
        counted = session.count(owed - len(stuck), patient=True)
        assert counted is not None
        if stuck and counted <= owed and not (counted == owed and session.refuses_retries):
            raise CannotTell(
                f"{len(stuck)} of the killed keys stayed unusable for {patience_seconds:g} s, "
                f"with {session.quote(stuck[0])}; if the server has a lease, set --patience above it"
            )
        if counted != owed:
            done = len(self.busy) - owed
            session.judge_count(counted + done, len(self.busy), "the keys left busy by a kill")
        if self.kept_busy:
            session.notes.depart("a key stays busy after a crash, so its retry has to wait")
        self.busy, self.owed = [], Decimal(0)
