"""Makes wrong set-up stop an ASGI server as it starts."""

import logging
from collections.abc import Awaitable, Callable

from onceward.core.errors import SetupError, Unavailable
from onceward.core.store import Store
from onceward.db.upkeep import require_tables
from onceward.web.asgi_messages import App, Message, Receive, Scope, Send

log = logging.getLogger("onceward")


async def checked_lifespan(
    app: App, check: Callable[[], Awaitable[None]], scope: Scope, receive: Receive, send: Send
) -> None:
    """Run `check` after the application's own start-up, which may be what migrates."""
    reported = False

    async def send_checked(message: Message) -> None:
        nonlocal reported
        if message["type"] == "lifespan.startup.complete":
            await check()
        reported = True
        await send(message)

    try:
        await app(scope, receive, send_checked)
    except SetupError as error:
        if not reported:  # a server takes a bare error to mean that lifespans are not supported
            await send({"type": "lifespan.startup.failed", "message": str(error)})
        raise


async def check_tables(store: Store) -> None:
    try:
        await store.loop_runner.io(require_tables(store))
    except Unavailable as error:  # an outage is no reason to keep the other routes down
        log.warning("Onceward could not check its tables at start-up. %s", error)
