"""What a run found, and the exit code that follows from it."""

from dataclasses import dataclass, field
from enum import StrEnum


class Verdict(StrEnum):
    PASSED = "passed"
    NOTED = "noted"  # The guarantee held, but a convention of the IETF draft did not.
    FAILED = "failed"
    SKIPPED = "skipped"  # The trial needs an option, or does not apply to this request.
    INCONCLUSIVE = "inconclusive"  # The trial should have given a verdict and could not.


class Finding(Exception):
    """Ends a trial early."""

    verdict: Verdict


class Broken(Finding):
    """A repeated or missing effect, or another request's answer."""

    verdict = Verdict.FAILED


class CannotTell(Finding):
    verdict = Verdict.INCONCLUSIVE


class NotApplicable(Finding):
    verdict = Verdict.SKIPPED


@dataclass(frozen=True, kw_only=True)
class Result:
    name: str
    title: str
    verdict: Verdict
    detail: str
    departures: list[str] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    fix: str | None = None


@dataclass(kw_only=True)
class Report:
    url: str
    trials: list[Result] = field(default_factory=list)
    not_seen: list[str] = field(default_factory=list)
    writes_sent: int = 0
    effect_step: str | None = None
    error: str | None = None

    @property
    def verdict(self) -> Verdict:
        verdicts = {trial.verdict for trial in self.trials}
        if Verdict.FAILED in verdicts:
            return Verdict.FAILED
        if self.error or Verdict.INCONCLUSIVE in verdicts:
            return Verdict.INCONCLUSIVE
        return Verdict.PASSED

    @property
    def exit_code(self) -> int:
        return {Verdict.PASSED: 0, Verdict.FAILED: 1, Verdict.INCONCLUSIVE: 2}[self.verdict]
