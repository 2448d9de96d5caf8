"""Runs the trials in order, and turns what they find into a report."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import groupby

from onceward.check import crash, trials
from onceward.check.opening import Opening, open_session
from onceward.check.options import Options
from onceward.check.redact import display
from onceward.check.report import CannotTell, Finding, Report, Result, Verdict
from onceward.check.server import Server
from onceward.check.session import Notes, Session, plain
from onceward.check.wire import Wire

_EVIDENCE_LINES = 24
_SOUND = (Verdict.PASSED, Verdict.NOTED)


@dataclass(frozen=True)
class Trial:
    name: str
    title: str
    operations: int  # The most that a correct server carries out.
    run: Callable[[Opening, Session], str]
    fix: str


def _later(trial: Callable[[Session], str]) -> Callable[[Opening, Session], str]:
    return lambda _, session: trial(session)


TRIALS = (
    Trial(
        "retry",
        "Plain retry",
        1,
        Opening.plain_retry,
        "Look the key up before doing any work, and answer a finished key from its record.",
    ),
    Trial(
        "new-key",
        "New key, same body",
        2,
        Opening.new_key,
        "Find records by key, not by body: two equal payments under two keys are two payments.",
    ),
    Trial(
        "lost-answer",
        "Answer lost on the way back",
        1,
        _later(trials.lost_answer),
        "Commit the key's record before sending the answer, and keep it whatever happens to the connection.",
    ),
    Trial(
        "hang-up",
        "Client hangs up early",
        len(trials.HANG_UP_MOMENTS),
        _later(trials.early_hang_up),
        "When a request is cancelled, keep both the effect and the key's record, or neither.",
    ),
    Trial(
        "race",
        "Racing copies",
        len(trials.RACE_SPREADS),
        _later(trials.racing_copies),
        "Claim the key atomically before the work, by a unique constraint or a lock that all workers share.",
    ),
    Trial(
        "other-body",
        "One key, another body",
        2,
        _later(trials.other_body),
        "Store a fingerprint of the request with the key. On a mismatch answer 422, and keep the record.",
    ),
    Trial(
        "reordered",
        "Members reordered",
        1,
        _later(trials.reordered_members),
        "Find records by key alone, and take the fingerprint of the parsed body with its members sorted.",
    ),
    Trial(
        "missing-key",
        "Missing key",
        2,
        _later(trials.missing_key),
        "Refuse a request without a key before any work, or run it without storing or looking up a record.",
    ),
    Trial(
        "malformed-key",
        "Malformed key",
        3,
        _later(trials.malformed_key),
        "Answer 400, before any work, to a key that cannot be stored whole. Never ignore or shorten it.",
    ),
    Trial(
        "two-callers",
        "One key, two callers",
        6,
        _later(trials.two_callers),
        "Store and look up each key under the authenticated caller's id.",
    ),
    Trial(
        "crash",
        "Killed around the commit",
        0,
        _later(crash.crash),
        "Write the key's record in the same database transaction as the effect, and answer after its commit.",
    ),
    Trial(
        "late-effects",
        "Late duplicates",
        1,
        _later(trials.late_effects),
        "Queue background work only for the request that claimed the key, and deduplicate its deliveries.",
    ),
)


def most_operations(options: Options) -> int:
    crashes = crash.operations_for(options.kills) if options.command else 0
    wanted = (trial for trial in TRIALS if trial.name != "two-callers" or options.other_headers)
    return min(options.max_writes, crashes + sum(trial.operations for trial in wanted))


def run(options: Options, progress: Callable[[str], None]) -> Report:
    report = Report(url=display(options.url))
    with ExitStack() as stack:
        wire = stack.enter_context(closing(Wire(options.timeout_seconds)))
        server = (
            stack.enter_context(closing(Server(options.command, options.url))) if options.command else None
        )
        session = Session(options, wire, server, progress)
        try:
            if server:
                progress("Starting the server")
                server.start()
            progress("Learning what one operation looks like")
            opening = open_session(session)
        except CannotTell as error:
            report.error = str(error)
            report.trials = [_not_run(trial, "not run") for trial in TRIALS]
        else:
            report.trials = _run_trials(opening, session, progress)
    report.writes_sent = session.writes_sent
    report.effect_step = plain(session.step) if session.step else None
    if options.effects is None:
        report.not_seen.append("Work that is repeated or dropped behind a correct answer. Give --effects.")
    if options.command is None:
        report.not_seen.append("An effect and its key that commit apart. Give --command and --effects.")
    return report


def _run_trials(opening: Opening, session: Session, progress: Callable[[str], None]) -> list[Result]:
    results: list[Result] = []
    for number, trial in enumerate(TRIALS, 1):
        if any(result.name == "new-key" and result.verdict not in _SOUND for result in results):
            results.append(_not_run(trial, "not run, since it needs a new key to make a new operation"))
            continue
        progress(f"[{number}/{len(TRIALS)}] {trial.title}")
        results.append(_run_trial(trial, opening, session))
    return results


def _run_trial(trial: Trial, opening: Opening, session: Session) -> Result:
    session.notes = notes = Notes()
    try:
        detail = trial.run(opening, session)
        verdict = Verdict.NOTED if notes.departures else Verdict.PASSED
    except Finding as finding:
        detail, verdict = str(finding), finding.verdict
    went_wrong = verdict in (Verdict.FAILED, Verdict.INCONCLUSIVE)
    if went_wrong and session.effects:
        # The next trial must not be blamed for what this one left uncounted.
        with suppress(CannotTell):
            session.effects.moved()
    return Result(
        name=trial.name,
        title=trial.title,
        verdict=verdict,
        detail=detail,
        departures=notes.departures,
        evidence=_condensed(notes.evidence) if went_wrong else [],
        fix=trial.fix if verdict is Verdict.FAILED else None,
    )


def _condensed(evidence: list[str]) -> list[str]:
    runs = [(line, len(list(copies))) for line, copies in groupby(evidence)]
    return [line + (f" ({times} times)" if times > 1 else "") for line, times in runs[-_EVIDENCE_LINES:]]


def _not_run(trial: Trial, why: str) -> Result:
    return Result(name=trial.name, title=trial.title, verdict=Verdict.SKIPPED, detail=why)
