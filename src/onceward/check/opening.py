"""The first three writes: a request, its retry, and a second request.

They teach the session what one effect and one operation look like on this API, and are themselves
the first two trials.
"""

from dataclasses import dataclass, replace
from decimal import Decimal

from onceward.check.body import UNIQUE, reference_field
from onceward.check.identity import Identity
from onceward.check.report import Broken, CannotTell
from onceward.check.session import Operation, Session, plain
from onceward.check.wire import Answer


@dataclass(frozen=True)
class Opening:
    operation: Operation
    first: Answer
    retry: Answer
    second: Answer
    retry_effects: Decimal | None
    second_effects: Decimal | None
    evidence: list[str]

    def plain_retry(self, session: Session) -> str:
        session.notes.evidence += self.evidence
        if self.retry_effects is not None:
            session.judge_count(1 + self.retry_effects, 1, "a request and its retry")
        elif not session.identity.paths:
            session.require(self.second)
        session.judge_replay(self.first, self.retry)
        return "one operation"

    def new_key(self, session: Session) -> str:
        session.notes.evidence += self.evidence
        session.require(self.second)
        if self.second_effects == 0 or (self.second_effects is None and self._looks_replayed()):
            name = None if session.options.has_unique else reference_field(session.options.data)
            if name:
                raise CannotTell(
                    f"a new key got the first answer, which is right if {name} names the operation; "
                    f"put {UNIQUE.decode()} in its value"
                )
            if session.effects and not self._looks_replayed():
                session.require_live_count(session.options.changed_data)
            raise Broken("missing effect: a second operation, under a new key, was answered but not done")
        if self.second_effects is None and not session.identity.paths:
            raise CannotTell("the answers do not tell one operation from another; give --effects")
        if self.second_effects not in (None, 1):
            raise CannotTell("the --effects count does not move by the same step for each request")
        if not session.options.has_unique:
            return "two operations"
        return self._same_reference(session)

    def _same_reference(self, session: Session) -> str:
        again = session.attempt(session.operation(body=self.operation.body), "same body, new key")
        if again.unavailable:
            raise CannotTell(f"the same body under a new key got {session.quote(again)}")
        is_new = again.ok and session.identity.same(self.first, again) is not True
        if session.count(int(is_new)) or is_new:
            return "two operations"
        return "two operations; a unique value is used only once, whatever the key"

    def _looks_replayed(self) -> bool:
        return self.second.says_replayed or bool(
            Identity.of_created(self.first).same(self.first, self.second)
        )


def open_session(session: Session) -> Opening:
    effects = session.effects
    if effects:
        effects.value = effects.read()
        if effects.moved(thorough=True):
            raise CannotTell(
                "the --effects count moves by itself; count something that only this check changes"
            )

    operation, first = _first_request(session)
    if effects:
        session.step = effects.moved(bool, thorough=True)
        session.note_count(session.step)
        if not session.step:
            raise CannotTell(
                f"a request got {first.status}, but the --effects count stayed at {plain(effects.value)}: "
                "the effect is missing, or that URL does not count it, as with a list cut to one page"
            )

    retry = session.retry(operation)
    session.refuses_retries = not retry.ok and not retry.unavailable
    retry_effects = None
    if effects:
        distance = effects.moved(thorough=True)
        session.note_count(distance)
        retry_effects = distance / session.step

    second = session.follow(session.operation(), "second request")
    second_effects = session.count(int(second.ok))
    session.latency_seconds = min(first.latency_seconds, second.latency_seconds)
    if second.ok:
        sent = [str(operation.key).strip('"'), operation.unique]
        session.identity = Identity.learn(first, retry, second, sent=sent, counted_once=retry_effects == 0)
    else:
        session.identity = Identity.of_created(first)
    return Opening(operation, first, retry, second, retry_effects, second_effects, session.notes.evidence)


def _first_request(session: Session) -> tuple[Operation, Answer]:
    """Most APIs take a bare key. One that follows the draft to the letter takes only a quoted one."""
    operation = session.operation()
    answer = session.attempt(operation, "request")
    if answer.status == 400:
        session.quotes_keys = True
        operation = replace(operation, key=session.operation().key)
        answer = session.attempt(operation, "request with a quoted key")
    return operation, session.require(answer)
