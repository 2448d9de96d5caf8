"""The rules of a protected HTTP route. Adapters translate their framework's objects to and from these."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar, Literal, Self, TypedDict, Unpack, cast

import msgspec

from onceward.core.errors import (
    MissingKey,
    OncewardError,
    ReplayForbidden,
    RequestTooLarge,
    ResultNotStorable,
    SetupError,
)
from onceward.core.fingerprint import fingerprint_request
from onceward.core.keys import check_name, parse_key
from onceward.core.protocol import KeyHolder
from onceward.core.records import Answer, Claim, decode_result, encode_result, too_large
from onceward.core.runner import Runner
from onceward.core.settings import Duration, Settings, count, milliseconds, refuse_unknown, seconds
from onceward.core.transaction import CURRENT, Phase, Transaction
from onceward.core.transient import Transient

Effects = Literal["database", "steps", "external"]

REPLAYED = ("idempotent-replayed", "true")
HTTP_OPERATION = "http"
DENIALS = (401, 403)  # the only refusals that outrank a completed key
# 307 and 308 tell the client to send this very request elsewhere, where it will need its key.
RECORDED_STATUSES = frozenset({*range(200, 400), 402, 404, 409, 410} - {307, 308})
_UNREPLAYED_HEADERS = frozenset(
    {
        *("set-cookie", "authorization", "authentication-info", "proxy-authenticate", "date", "server"),
        *("connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"),
    }
)


class RouteOptions(TypedDict, total=False):
    required: bool
    retention: Duration
    wait: Duration
    lease: Duration  # with effects="external": how long a handler may take before its key is parked
    unattempted_statuses: Collection[int]  # with effects="external": given only before any effect
    operation: str
    exclude: Sequence[str]
    recorded_statuses: Collection[int]
    max_body_bytes: int
    authorize_replay: Callable[..., Any] | None
    other_databases: Collection[Any]


@dataclass(frozen=True, slots=True)
class Route:
    effects: Effects
    required: bool
    retention_ms: int
    wait_s: float
    lease_ms: int
    unattempted_statuses: frozenset[int]
    operation: str
    exclude: tuple[str, ...]
    recorded_statuses: frozenset[int]
    max_body_bytes: int
    max_result_bytes: int
    authorize_replay: Callable[..., Any] | None
    other_databases: tuple[object, ...]

    @classmethod
    def of(cls, settings: Settings, effects: Effects | None, **options: Unpack[RouteOptions]) -> Self:
        refuse_unknown(options, RouteOptions)
        if effects not in ("database", "steps", "external"):
            raise SetupError(
                'Say where the handlers\' effects are: effects="database" if a rollback undoes them all, '
                'effects="steps" if they are all in once.steps functions, '
                'or effects="external" if they call anyone else.'
            )
        if effects == "steps" and not options.get("required", True):
            raise SetupError('Steps resume under the key, so effects="steps" cannot have required=False.')
        retention, exclude = options.get("retention"), options.get("exclude", ())
        if isinstance(exclude, str):
            raise SetupError("exclude must be a list of field names, not one string.")
        if not isinstance(other_databases := options.get("other_databases", ()), Collection):
            raise SetupError("other_databases must be a list, such as [audit_engine].")
        return cls(
            effects=effects,
            required=options.get("required", True),
            retention_ms=settings.retention_ms if retention is None else milliseconds("retention", retention),
            wait_s=seconds("wait", options.get("wait", settings.wait_s), least_s=0),
            lease_ms=milliseconds("lease", options.get("lease", settings.claim_timeout_ms / 1000)),
            unattempted_statuses=frozenset(options.get("unattempted_statuses", ())),
            operation=check_name("operation", options.get("operation", HTTP_OPERATION)),
            exclude=tuple(exclude),
            recorded_statuses=frozenset(options.get("recorded_statuses", RECORDED_STATUSES)),
            max_body_bytes=count("max_body_bytes", options.get("max_body_bytes", 10 << 20)),
            max_result_bytes=settings.max_result_bytes,
            authorize_replay=options.get("authorize_replay"),
            other_databases=tuple(other_databases),
        )

    def key(self, header_values: Sequence[str]) -> str | None:
        key = parse_key(header_values)
        if key is None and self.required:
            raise MissingKey(
                "Send an Idempotency-Key header: a new unique value, such as a UUID, for each operation, "
                "and the same value on each retry of it."
            )
        return key

    def check_body_size(self, size_bytes: int) -> None:
        if size_bytes > self.max_body_bytes:
            raise RequestTooLarge(f"The request body is over {self.max_body_bytes} bytes. Send less.")

    def claim(
        self,
        scope: str,
        key: str | None,
        method: str,
        path: str,
        query: bytes,
        content_type: str,
        body: bytes,
    ) -> Claim | None:
        if key is None:
            return None
        fingerprint = fingerprint_request(method, path, query, content_type, body, exclude=self.exclude)
        return Claim(scope, self.operation, key, bytes(fingerprint), self.retention_ms)


def problem_answer(error: OncewardError) -> Answer:
    """The RFC 9457 response for `error`."""
    body = msgspec.json.encode(error.problem())
    headers = [("content-type", "application/problem+json"), ("content-length", str(len(body)))]
    if error.retry_after_s is not None:
        headers.append(("retry-after", str(error.retry_after_s)))
    return Answer(error.status, headers, body)


def stream_refused() -> ResultNotStorable:
    return ResultNotStorable(
        "A streamed response cannot be recorded, so any transaction was rolled back. Return it all at once."
    )


def invites_retry(answer: Answer) -> bool:
    return any(name.lower() == "retry-after" for name, _ in answer.headers)


def _replayable(answer: Answer) -> Answer:
    given = answer.headers
    names = "".join(by_name := dict(given))
    if names == names.lower() and _UNREPLAYED_HEADERS.isdisjoint(by_name):
        return answer
    headers = [(name, value) for each, value in given if (name := each.lower()) not in _UNREPLAYED_HEADERS]
    if len(headers) < len(given):
        named = ",".join(value for name, value in given if name.lower() == "connection")
        of_this_hop = {token.strip().lower() for token in named.split(",")}
        headers = [header for header in headers if header[0] not in of_this_hop]
    return Answer(answer.status, headers, answer.body)


class Exchange(Transient):
    """One request's way through the protocol. `run` drives it, unless the framework calls back mid-way."""

    _route: Route
    holder: KeyHolder
    _runner: Runner
    keyed: bool

    entered: ClassVar[bool] = True  # the key is claimed after all checks, so none can refuse before it
    transaction = cast(Transaction | None, property(attrgetter("holder.transaction")))

    def abandon(self, error: Exception | None) -> Awaitable[bool]:
        return self.holder.abandon(error)

    def close(self) -> Awaitable[None]:
        return self.holder.close()

    async def replay(self) -> Answer | None:
        """The recorded answer, or None when the handler should run."""
        result = await self.holder.claim()
        if result is None:
            if self._route.other_databases and (transaction := self.holder.transaction):
                transaction.other_databases = self._route.other_databases
            return None
        answer = decode_result(result)
        if not isinstance(answer, Answer):
            raise SetupError("This route shares its operation name with a function. Rename one of them.")
        return Answer(answer.status, [*answer.headers, REPLAYED], answer.body)

    async def settle(self, answer: Answer, *, handled: bool = True) -> bool:
        """Commit or roll back, as `answer` calls for. True: send it. False: start again from `replay`.

        `handled` is False for an answer that no handler gave, such as a router's 404.
        """
        transaction = self.holder.transaction
        # The adapter may call this from inside the handler's context.
        inside = CURRENT.set(transaction.enclosing if transaction else CURRENT.get())
        try:
            if (
                400 <= answer.status < 500
                and transaction
                and not transaction.fault
                and transaction.link.conclude
            ):
                await self._runner.io(transaction.link.conclude(refused=True))
            recorded = await self._is_recorded(answer, transaction, handled)
            most_bytes = self._route.max_result_bytes
            result = encode_result(_replayable(answer), most_bytes) if recorded and self.keyed else b""
        except Exception as error:
            if await self.holder.abandon(error):
                return False
            raise
        else:
            if recorded:
                return await self.holder.commit(result)
            if await self.holder.abandon(None):
                return False
            if transaction:
                transaction.phase = Phase.ANSWERED
            return True
        finally:
            CURRENT.reset(inside)

    def check_answer_size(self, size_bytes: int) -> None:
        if self.keyed and size_bytes > self._route.max_result_bytes:
            raise too_large(self._route.max_result_bytes)

    async def _is_recorded(self, answer: Answer, transaction: Transaction | None, handled: bool) -> bool:
        status = answer.status
        # A refusal that invites a retry must not be what the retry gets.
        if (
            handled
            and status in self._route.recorded_statuses
            and (status < 400 or not invites_retry(answer))
        ):
            return True
        if status == 412 or status >= 500 or transaction is None or transaction.fault:
            return False
        return transaction.final or await self._runner.io(transaction.wrote())

    async def run(
        self, handler: Callable[[], Awaitable[Answer]], may_replay: Callable[[], Awaitable[Any]] | None = None
    ) -> Answer:
        """Gives the very object that `handler` last returned, or a replay. Raises what it raised."""
        try:
            while (replayed := await self.replay()) is None:
                outside = CURRENT.set(self.holder.transaction)
                try:
                    answer = await handler()
                except Exception as error:
                    if await self.holder.abandon(error):
                        continue
                    raise
                finally:
                    CURRENT.reset(outside)
                if await self.settle(answer):
                    return answer
        finally:
            await self.holder.close()
        if may_replay:
            check_replay(await may_replay())
        return replayed


def check_replay(verdict: object) -> None:
    """Only True lets a replay out, so a hook that forgets to answer fails closed."""
    if verdict is not True:
        raise ReplayForbidden("You are no longer allowed to see the answer recorded under this key.")
