"""The trials that need only requests. Each returns what it saw, or raises a Finding."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from onceward.check.body import UNIQUE, reordered
from onceward.check.report import Broken, CannotTell, NotApplicable
from onceward.check.session import Operation, Session
from onceward.check.wire import Answer, HangUp

# Moments are fractions of the time that the server takes to answer.
HANG_UP_MOMENTS = (0.1, 0.5, 0.9)
RACE_SPREADS = (0.0, 0.0, 1.2)
RACE_COPIES = 8
_GATHER_SECONDS = 2.0
_LONG_KEY_CHARS = 1000


def lost_answer(session: Session) -> str:
    operation = session.operation()
    # With nothing to count, the lost answer is read first, as the only witness of what was done.
    lost = session.send(operation, "request, answer lost", reset_after="head" if session.effects else "body")
    if not lost.ok:
        lost = session.require(session.retry(operation) if lost.unavailable else lost)
    retry = session.retry(operation)
    session.judge_retry(lost, retry, "a request whose answer was lost, and its retry,")
    return "one operation"


def early_hang_up(session: Session) -> str:
    if session.effects is None:
        raise NotApplicable("needs --effects, since no answer shows what the abandoned request did")

    def hang_up(moment: float) -> None:
        time.sleep(moment * session.latency_seconds)
        raise HangUp

    for moment in HANG_UP_MOMENTS:
        operation = session.operation()
        session.send(operation, "request", sent=partial(hang_up, moment))
        busy_seconds = (
            2 * session.latency_seconds if session.refuses_retries else session.options.patience_seconds
        )
        retry = session.retry(operation, busy_seconds=busy_seconds)
        counted = session.count(1)
        if (
            not retry.ok
            and counted is not None
            and counted <= 1
            and not (counted and session.refuses_retries)
        ):
            raise CannotTell(f"after a hang-up the retry still got {session.quote(retry)}; see --patience")
        session.judge_count(counted, 1, "an abandoned request and its retry")
        session.judge_replay(retry, retry)
    return f"one operation in each of {len(HANG_UP_MOMENTS)} rounds"


def racing_copies(session: Session) -> str:
    for spread in RACE_SPREADS:
        operation = session.operation()
        answers = race(session, operation, spread)
        winners = [answer for answer in answers if answer.ok]
        if winners:
            first, retry = winners[0], session.retry(operation)
        else:
            retry = session.retry(operation, busy_seconds=session.options.patience_seconds)
            first = session.require(retry)
        session.expect(1, f"{RACE_COPIES} copies of one request")
        session.judge_replay(first, retry)
        for answer in answers:
            if session.identity.same(retry if retry.ok else first, answer) is False:
                session.judge_replay(retry if retry.ok else first, answer)
            if not answer.ok and answer.status not in (409, 429):
                session.notes.depart(
                    f"a copy in flight gets {answer.status or 'no answer'}; the draft says 409"
                )
        if sum(answer.status not in (None, 429) for answer in answers) < 2:
            raise CannotTell("the copies were turned away before they could race")
    return f"one operation in each of {len(RACE_SPREADS)} races of {RACE_COPIES}"


def race(session: Session, operation: Operation, spread: float) -> list[Answer]:
    """Connects every copy first, then releases them together, or spread to meet the first one's commit."""
    gate = threading.Barrier(RACE_COPIES, timeout=_GATHER_SECONDS)

    def wait_for_the_others(index: int) -> None:
        with suppress(threading.BrokenBarrierError):
            gate.wait()
        time.sleep(spread * session.latency_seconds * index / (RACE_COPIES - 1))

    def send(index: int) -> Answer:
        return session.send(operation, f"copy {index + 1}", connected=partial(wait_for_the_others, index))

    with ThreadPoolExecutor(RACE_COPIES) as pool:
        return list(pool.map(send, range(RACE_COPIES)))


def other_body(session: Session) -> str:
    template = session.options.changed_data
    if template is None:
        raise NotApplicable("needs --other-data, since the body has no amount to change")
    operation = session.operation()
    first = session.perform(operation)
    session.expect(1, "one request")
    changed = replace(operation, body=template.replace(UNIQUE, operation.unique.encode()))
    reuse = session.follow(changed, "other body")
    repeated = session.count(int(reuse.ok and session.identity.same(first, reuse) is False))
    if repeated or session.identity.same(first, reuse) is False:
        raise Broken("repeated effect: one key ran a second time when the body changed")
    if reuse.ok and session.identity.paths and session.identity.same(first, reuse) is None:
        raise CannotTell(f"the other body got {session.quote(reuse)}, which names no operation")
    if reuse.ok:
        raise Broken("another request's answer: a different body was told of success, under a used key")
    retry = session.retry(operation, "first body again")
    session.expect(0, "the first body, sent again after another,")
    session.judge_replay(first, retry)
    if reuse.unavailable and reuse.status != 500:
        raise CannotTell(f"the other body got {session.quote(reuse)}")

    # The refusal proves nothing if the other body is refused under any key.
    control = session.attempt(session.operation(template), "other body, new key")
    if not control.ok:
        raise CannotTell(f"the other body gets {session.quote(control)} under any key; give --other-data")
    if session.effects:
        session.effects.moved(bool)
    if reuse.status != 422:
        session.notes.depart(f"a reused key gets {reuse.status}; the draft says 422")
    return f"refused with {reuse.status}"


def reordered_members(session: Session) -> str:
    operation = session.operation()
    body = reordered(operation.body)
    if body is None:
        raise NotApplicable("the body has no members to reorder")
    first = session.perform(operation)
    retry = session.retry(replace(operation, body=body), "members reordered")
    session.expect(1, "a request and its reordered retry")
    if not retry.ok and not retry.unavailable and not session.refuses_retries:
        session.notes.depart(f"a retry with reordered members is refused with {retry.status}, not replayed")
    else:
        session.judge_replay(first, retry)
    return "one operation"


def missing_key(session: Session) -> str:
    first = session.attempt(session.operation(key=None), "request")
    if not first.ok:
        return _judge_refusal(session, first, "a missing key")
    # Without a key, a server may fairly take an equal body for a retry, even one from an earlier run.
    counted = session.count(1)
    if counted:
        session.judge_count(counted, 1, "a request without a key")
    template = session.options.changed_data
    second = session.follow(session.operation(template, key=None), "second request")
    if not second.ok:
        session.notes.depart(f"one request without a key was accepted, and the next got {second.status}")
    elif not _ran_apart(session, first, second):
        differed = template is not None or session.options.has_unique
        if differed and (counted != 0 or session.identity.same(first, second) is not False):
            raise Broken("missing effect: two different requests without a key were taken for one")
        session.notes.depart("equal requests without a key are taken for one")
    return "the key is optional"


def malformed_key(session: Session) -> str:
    outcomes = []
    long_key = str(uuid.uuid4()).ljust(_LONG_KEY_CHARS, "k")
    for subject, key in (("an unclosed quote", f'"{uuid.uuid4()}'), ("a long key", session.spell(long_key))):
        operation = session.operation(key=key)
        first = session.attempt(operation, subject)
        if not first.ok:
            outcomes.append(f"{subject} is {_judge_refusal(session, first, subject)}")
            continue
        session.judge_retry(first, session.retry(operation), f"a request with {subject}, and its retry,")
        outcomes.append(f"{subject} works as a key")
        if long_key not in key:
            session.notes.depart("a key with an unclosed quote is accepted; it is no string by the draft")
            continue
        sibling = session.follow(session.operation(key=session.spell(long_key[:-1] + "j")), "other ending")
        if not sibling.ok:
            session.notes.depart(f"a long key that differs only at its end gets {sibling.status}")
        elif not _ran_apart(session, first, sibling):
            raise Broken("missing effect: two long keys that differ only at the end were taken for one")
    return "; ".join(outcomes)


def two_callers(session: Session) -> str:
    caller = session.options.other_headers
    if caller is None:
        raise NotApplicable("needs a second caller's credentials in --other-header")
    # The second caller's effects may show only to that caller, or not at all.
    theirs = session.effects_seen_by(caller)
    try:
        if theirs:
            theirs.value = theirs.read()
    except CannotTell:
        theirs = None
    session.perform(session.operation(caller=caller), "second caller, own key")
    if theirs and not theirs.moved(bool):
        theirs = None
    if theirs is None and not session.identity.paths:
        raise CannotTell("neither the answers nor --effects show the second caller's operations")

    try:
        # Ids that are numbered per caller can agree by chance, but not again after one caller moves on.
        for _ in range(2):
            operation = session.operation()
            if session.effects:
                session.effects.moved()
            first = session.perform(operation, "first caller")
            session.expect(1, "one request")
            if theirs:
                theirs.moved()
            second = session.follow(replace(operation, caller=caller), "second caller")
            if second.unavailable:
                raise CannotTell(f"the second caller got {session.quote(second)}")
            if not second.ok:
                session.notes.depart(f"another caller's key gets {second.status}; keys should be per caller")
                return "nothing leaked"
            same = session.identity.same(first, second)
            if theirs.moved(bool) if theirs else same is False:
                return "two operations"
            if same is False or (same is None and not theirs):
                raise CannotTell("the second caller got an answer of its own, but no effect could be seen")
            session.perform(session.operation(), "first caller, own key")
            session.expect(1, "one request")
        raise Broken("another request's answer: the second caller was given the first caller's result")
    finally:
        if session.effects:
            session.effects.moved()


def late_effects(session: Session) -> str:
    """Also proves that the count still moves, without which earlier duplicates could have gone unseen."""
    if session.effects is None:
        raise NotApplicable("needs --effects")
    session.perform(session.operation())
    distance = session.effects.moved(bool, thorough=True)
    session.note_count(distance)
    session.judge_count(distance / session.step, 1, "the last request, with what arrived late,")
    return "none"


def _judge_refusal(session: Session, answer: Answer, subject: str) -> str:
    if answer.status in (None, 402, 429, 502, 503, 504):
        raise CannotTell(f"a request with {subject} got {session.quote(answer)}")
    if session.count(0):
        raise Broken(
            f"a request with {subject} got {answer.status}, yet took effect; sent again, it is repeated"
        )
    if answer.status != 400:
        session.notes.depart(f"{subject} gets {answer.status}; the draft's status for a bad key is 400")
    return f"refused with {answer.status}"


def _ran_apart(session: Session, first: Answer, second: Answer) -> bool:
    """Whether the second of two successes was an operation of its own."""
    same = session.identity.same(first, second)
    if session.effects is None:
        if same is None:
            raise CannotTell("the answers do not tell one operation from another; give --effects")
        return not same
    distance = session.effects.moved(bool)
    session.note_count(distance)
    if not distance:
        session.require_live_count()
    return bool(distance)
