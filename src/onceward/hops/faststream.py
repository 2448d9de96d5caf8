"""RabbitMQ through FastStream: a subscriber that acknowledges after the commit, and a sender for relays."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from inspect import iscoroutinefunction
from typing import Any

from faststream import AckPolicy
from faststream.exceptions import NackMessage, RejectMessage
from faststream.rabbit import (
    Channel,
    RabbitBroker,
    RabbitExchange,
    RabbitMessage,
    RabbitQueue,
    RabbitRouter,
)
from pamqp.commands import Basic

from onceward.core.errors import InFlight, OutcomeUnknown, SetupError, Unavailable
from onceward.core.keys import check_name
from onceward.core.settings import count
from onceward.hops.events import Delivery, SendFailed
from onceward.hops.inbox import DEFAULT_SCOPE, InvalidMessage, Message

__all__ = ["publisher", "subscribe"]

log = logging.getLogger("onceward")

_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 2.0


def subscribe(
    broker: RabbitBroker | RabbitRouter,
    queue: RabbitQueue,
    handle: Callable[[Message], Awaitable[object]],
    *,
    exchange: RabbitExchange | str | None = None,
    scope: Any = DEFAULT_SCOPE,
    prefetch: int = 256,
    attempts: int = 3,
    dead_letter_policy: bool = False,
) -> None:
    """Give each message of `queue` to `handle`, which is usually a consumer's, and then acknowledge it.

    One that is invalid, or whose handler fails `attempts` times, is dead-lettered. `dead_letter_policy` says
    that a policy on the broker, and not the queue's arguments, arranges where it goes.
    """
    if not iscoroutinefunction(handle):
        raise SetupError("subscribe() takes an async function, such as the `handle` of an async consumer.")
    if not dead_letter_policy and "x-dead-letter-exchange" not in (getattr(queue, "arguments", None) or {}):
        raise SetupError(
            "RabbitMQ would drop the messages that this queue rejects. Give a RabbitQueue with the argument "
            "x-dead-letter-exchange or, if a policy sets that, pass dead_letter_policy=True."
        )
    scope, attempts = check_name("scope", scope), count("attempts", attempts)
    subscriber = broker.subscriber(
        queue,
        exchange,
        channel=Channel(prefetch_count=count("prefetch", prefetch)),
        ack_policy=AckPolicy.REJECT_ON_ERROR,
        no_reply=True,
        title=getattr(queue, "name", str(queue)),
    )

    @subscriber
    async def receive(payload: Any, delivered: RabbitMessage) -> None:
        # Not delivered.message_id, which FastStream makes up afresh when a message has none.
        message = Message(delivered.raw_message.message_id, payload, scope, delivered)
        await _settle(handle, message, attempts, lambda: subscriber.running)


async def _settle(
    handle: Callable[[Message], Awaitable[object]],
    message: Message,
    attempts: int,
    running: Callable[[], bool],
) -> None:
    """It waits out an outage with the message in hand, since a requeue counts towards a delivery limit."""
    pause_s = _FIRST_PAUSE_S
    while True:
        try:
            await handle(message)
            return
        except InvalidMessage as error:
            log.error("Dead-lettering a message. %s", error)
            raise RejectMessage from error
        except (Unavailable, OutcomeUnknown, InFlight) as error:
            if pause_s == _FIRST_PAUSE_S:
                log.warning("Holding a message until it can be handled: %s", type(error).__name__)
        except Exception:
            attempts -= 1
            if not attempts:
                raise
        await asyncio.sleep(random.uniform(pause_s / 2, pause_s))
        pause_s = min(pause_s * 2, _LONGEST_PAUSE_S)
        if not running():
            raise NackMessage


def publisher(
    broker: RabbitBroker, exchange: RabbitExchange | str | None = None, *, routing_key: str | None = None
) -> Callable[[Delivery], Awaitable[None]]:
    """A sender for `AsyncOutbox.relay`. Unless it is given, the routing key is the event's type."""

    async def send(event: Delivery) -> None:
        confirmation = await broker.publish(
            event.body,
            exchange=exchange,
            routing_key=event.type if routing_key is None else routing_key,
            message_id=event.id,
            message_type=event.type,
            content_type="application/json",
            persist=True,
            mandatory=True,
        )
        # By default FastStream reports a message that no queue took by returning it, without an error.
        if not isinstance(confirmation, Basic.Ack):
            raise SendFailed("No queue took the message, or the channel has publisher confirms turned off.")

    return send
