"""The retry loop, written once over whatever sends and sleeps."""

import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping
from datetime import timedelta
from time import monotonic
from typing import Any, Protocol

import httpx

from onceward.client.intent import Intent, intent_for
from onceward.client.origins import Origin, parse_origins
from onceward.client.rules import SAFE_METHODS, Proof, Verdict, backoff_s, judge, retry_after_s
from onceward.core.errors import InvalidRequest, OutcomeUnknown, RequestTooLarge, SetupError
from onceward.core.keys import KEY_HEADER

DEFAULT_DEADLINE_S = 60
DEFAULT_MAX_BODY_BYTES = 10 * 2**20
# Sockets take zero to mean "do not block".
_MIN_TIMEOUT_S = 0.001

logger = logging.getLogger("onceward.client")

Origins = Iterable[str | httpx.URL] | str | httpx.URL
Read = Callable[[], Awaitable[bytes | None]]
"""Gives the next piece of a body, or None at its end."""


class Unsettled(OutcomeUnknown):
    """The `OutcomeUnknown` that a client raises. `response` is the last attempt's answer, if it had one."""

    def __init__(self, detail: str, key: str | None = None, response: Any = None) -> None:
        super().__init__(detail, key)
        self.response = response


class Answer(Protocol):
    @property
    def status_code(self) -> int: ...
    @property
    def headers(self) -> Mapping[str, str]: ...


class Exchange[R: Answer](Protocol):
    """One request, in the terms of one HTTP library."""

    method: str
    origin: Origin
    headers: MutableMapping[str, Any]
    intent: Intent | None
    key_headers: list[str]

    def carry(self, intent: Intent) -> None:
        """Put the intent where the library's redirects will copy it from."""

    def label(self, response: R, key: str) -> None:
        """Put the key where `key_of` will find it."""

    def streamed_body(self) -> Read | None:
        """None if the request's body is in memory already."""

    def set_body(self, body: bytes) -> None: ...

    async def send(self, key_header: str | None, left_s: Callable[[], float] | None) -> R:
        """One attempt, up to the end of the response's headers."""

    def reader(self, response: R, left_s: Callable[[], float]) -> Read: ...

    def restore(self, response: R, held: bytes, cut_off: Callable[[], Exception] | None) -> None:
        """Put back what was read. With `cut_off` more follows, and that is the error if it breaks."""

    async def close(self, response: R) -> None: ...

    def load(self, response: R) -> None:
        """Make a response that was restored whole readable, as the library would have on returning it."""

    def judge(self, error: Exception) -> Verdict: ...

    def timed_out(self) -> Exception: ...

    async def sleep(self, seconds: float) -> None: ...


class Retrier:
    def __init__(self, origins: Origins, deadline: float | timedelta, max_body_bytes: int) -> None:
        deadline_s = deadline.total_seconds() if isinstance(deadline, timedelta) else deadline
        if not isinstance(deadline_s, int | float) or not 0 < deadline_s < math.inf:
            raise SetupError(f"deadline= is a positive number of seconds or a timedelta, not {deadline!r}.")
        if not isinstance(max_body_bytes, int) or max_body_bytes < 1:
            raise SetupError(f"max_body_bytes= is a positive integer, not {max_body_bytes!r}.")
        self.origins = parse_origins(origins)
        self.deadline_s = deadline_s
        self.max_body_bytes = max_body_bytes

    async def send[R: Answer](self, exchange: Exchange[R]) -> R:
        safe = exchange.method in SAFE_METHODS
        if not safe and exchange.origin in self.origins:
            return await self._send_keyed(exchange)
        # An intent here means that a keyed request was redirected.
        intent = exchange.intent
        try:
            if safe:
                await self._hold_body(exchange)
            response = await (_Call(self, exchange, None).run() if safe else exchange.send(None, None))
        except Exception as error:
            if intent is None:
                raise
            # A bare network error would read as if the keyed request had failed.
            story = f"The request was redirected to {exchange.origin}, which gave {_name(error)}."
            raise _unsettled(intent, story) from error
        if intent is None:
            return response
        exchange.label(response, intent.key)
        if response.status_code >= 400 and intent.open_attempts:
            # After a 303, a receipt that cannot be fetched does not mean that the payment failed.
            await exchange.close(response)
            story = f"The request was redirected to {exchange.origin}, which gave {_name(response)}."
            raise _unsettled(intent, story, response)
        intent.settled = response.status_code < 300
        return response

    async def _send_keyed[R: Answer](self, exchange: Exchange[R]) -> R:
        if exchange.intent is not None and exchange.intent.body_spent:
            raise InvalidRequest("This request's streamed body was partly read before. Build a new request.")
        intent = intent_for(exchange.key_headers, exchange.intent)
        exchange.carry(intent)
        # On the caller's own object, for auth flows that build their next request from its headers.
        exchange.headers[KEY_HEADER] = intent.header
        if exchange.streamed_body() is not None:
            intent.body_spent = True
            await self._hold_body(exchange)
            intent.body_spent = False
        try:
            response = await _Call(self, exchange, intent).run()
        except BaseException as error:
            if intent.open_attempts and not isinstance(error, OutcomeUnknown):
                # Cancellation must stay what it is, so the key can only go with it as a note.
                error.add_note(f"The request may have taken effect under Idempotency-Key {intent.key}.")
            raise
        exchange.label(response, intent.key)
        if 300 <= response.status_code < 400:
            # The library copies these headers to wherever the redirect points, perhaps by way of another
            # transport. If it comes back here for a listed origin, the intent supplies the key again.
            exchange.headers.pop(KEY_HEADER, None)
        return response

    async def _hold_body[R: Answer](self, exchange: Exchange[R]) -> None:
        read = exchange.streamed_body()
        if read is None:
            return
        body = await _read_past(read, self.max_body_bytes)
        if len(body) > self.max_body_bytes:
            raise RequestTooLarge(
                f"The streamed request body is over {self.max_body_bytes} bytes, the most that is kept for "
                "sending again. Nothing was sent. Raise max_body_bytes=, or pass the body as bytes."
            )
        exchange.set_body(body)


class _Call[R: Answer]:
    """The attempts that one request gets before one deadline. Without an intent, its method is safe."""

    def __init__(self, retrier: Retrier, exchange: Exchange[R], intent: Intent | None) -> None:
        self._exchange = exchange
        self._intent = intent
        self._max_body_bytes = retrier.max_body_bytes
        self._ends_at = monotonic() + retrier.deadline_s
        # An attempt with no time to be answered could only turn a known outcome into an unknown one.
        self._reserve_s = min(1.0, retrier.deadline_s / 5)
        self._results: Counter[int | None] = Counter()
        self._held_whole = False

    async def run(self) -> R:
        exchange, intent = self._exchange, self._intent
        while True:
            result, verdict = await self._attempt()
            pause_s = self._pause_s(result, verdict)
            if pause_s is None:
                break
            if not isinstance(result, Exception):
                await exchange.close(result)
            logger.info(
                "%s to %s gave %s; trying again in %.2f s.",
                exchange.method,
                exchange.origin,
                _name(result),
                pause_s,
            )
            await exchange.sleep(pause_s)

        if intent is not None and verdict.proof is Proof.FINAL:
            # While a body or a redirect's target is still to come, the call can yet fail, or meet a 401
            # that makes an auth flow send this request object again. That must be a replay.
            redirected = not isinstance(result, Exception) and 300 <= result.status_code < 400
            intent.settled = self._held_whole and not redirected
        elif intent is not None and intent.open_attempts:
            await self._give_up(intent, result)
        if isinstance(result, Exception):
            raise result
        return result

    async def _attempt(self) -> tuple[R | Exception, Verdict]:
        exchange, intent = self._exchange, self._intent
        in_doubt = intent is not None and intent.open_attempts > 0
        if intent is not None:
            intent.open_attempts += 1
        result: R | Exception
        try:
            result = await exchange.send(intent.header if intent else None, self._left_s)
            if intent is not None:
                await self._hold_answer(intent, result)
            verdict = judge(result.status_code, result.headers, keyed=intent is not None, in_doubt=in_doubt)
        except Exception as error:
            result, verdict = error, exchange.judge(error)
        if intent is not None and verdict.proof is Proof.NOT_THIS_ATTEMPT:
            intent.open_attempts -= 1
        return result, verdict

    async def _hold_answer(self, intent: Intent, response: R) -> None:
        """Read the body within the attempt, so that one that is cut off can be asked for again."""
        exchange = self._exchange
        self._held_whole = False
        if response.headers.get("Content-Type", "").lower().startswith("text/event-stream"):
            return
        read = exchange.reader(response, self._left_s)

        async def read_in_time() -> bytes | None:
            piece = await read()
            if piece is not None and monotonic() > self._ends_at:
                raise exchange.timed_out()
            return piece

        def cut_off() -> Exception:
            return _unsettled(intent, f"The body of a {response.status_code} answer was cut off.")

        try:
            held = await _read_past(read_in_time, self._max_body_bytes)
        except BaseException:
            await exchange.close(response)
            raise
        self._held_whole = len(held) <= self._max_body_bytes
        if self._held_whole:
            await exchange.close(response)
        exchange.restore(response, held, None if self._held_whole else cut_off)

    def _pause_s(self, result: R | Exception, verdict: Verdict) -> float | None:
        """None when there is to be no other attempt."""
        status = None if isinstance(result, Exception) else result.status_code
        self._results[status] += 1
        if self._results[status] > verdict.repeats:
            return None
        least_s = 0 if isinstance(result, Exception) else retry_after_s(result.headers)
        most_s = self._ends_at - monotonic() - self._reserve_s
        if least_s > most_s:
            return None
        return min(least_s + backoff_s(self._results.total()), most_s)

    async def _give_up(self, intent: Intent, result: R | Exception) -> None:
        exchange = self._exchange
        story = (
            f"{exchange.method} to {exchange.origin} may or may not have taken effect: "
            f"attempt {self._results.total()}, the last, gave {_name(result)}."
        )
        if isinstance(result, Exception):
            raise _unsettled(intent, story) from result
        if self._held_whole:
            exchange.load(result)
        await exchange.close(result)
        raise _unsettled(intent, story, result)

    def _left_s(self) -> float:
        return max(_MIN_TIMEOUT_S, self._ends_at - monotonic())


async def _read_past(read: Read, limit_bytes: int) -> bytes:
    """The whole body, or the first pieces that together pass the limit."""
    held = bytearray()
    while len(held) <= limit_bytes and (piece := await read()) is not None:
        held += piece
    return bytes(held)


def _name(result: Answer | Exception) -> str:
    # Never an error's text, which may quote the URL or a header.
    return type(result).__name__ if isinstance(result, Exception) else f"status {result.status_code}"


def _unsettled(intent: Intent, story: str, response: Answer | None = None) -> Unsettled:
    advice = f"To find out, send the same request again with Idempotency-Key {intent.key}."
    return Unsettled(f"{story} {advice}", intent.key, response)
