"""The two kinds of transaction for Onceward's own SQL.

`own_transaction` is for short work, and is an attempt like any other. `bare_transaction` is for work that
may take long, or run before the tables exist: it makes no claim, and has no deadline and no retries.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from onceward.core.attempts import Attempts
from onceward.core.errors import OncewardError, SetupError, Unavailable
from onceward.core.ports import Fault, Link, Mode
from onceward.core.store import Store
from onceward.core.transaction import current

_PATIENT = Mode("read-committed", lock_timeout_ms=120_000)
_READING = _PATIENT._replace(isolation="repeatable-read", read_only=True)


async def own_transaction[T](
    store: Store, work: Callable[[Link], Awaitable[T]], *, read_only: bool = False, scope: str = ""
) -> T:
    """Run `work(link)` and commit, at READ COMMITTED. It joins protected work that encloses it."""
    mode = store.mode._replace(isolation="read-committed", read_only=read_only)
    attempts = Attempts(store, store.runner, scope, mode)
    try:
        while True:
            await attempts.begin(())
            try:
                value = await work(attempts.transaction.link)
            except Exception as error:
                if await attempts.fail(error, ours=True):
                    continue
                raise
            if await attempts.commit(()):
                return value
    finally:
        await attempts.close()


async def bare_transaction[T](
    store: Store, work: Callable[[Link], Awaitable[T]], *, read_only: bool = False
) -> T:
    """Run `work(link)` and commit. It refuses to run inside protected work."""
    if current(store.driver.source):
        raise SetupError("This cannot run inside protected work. Call it before or after.")
    gate = store.read_gate if read_only else store.write_gate
    await gate.enter(store.runner, "")
    try:
        link = await store.driver.connect(read_only=read_only)
        try:
            await link.begin(_READING if read_only else _PATIENT)
            value = await work(link)
            await link.commit()
            await link.reset()
        except BaseException as error:
            lost = link.broken()
            with suppress(Exception):
                await link.discard()
            if isinstance(error, Exception) and not isinstance(error, OncewardError):
                _explain(error, Fault.LOST if lost else store.classify(error))
            raise
        await link.release()
        return value
    finally:
        gate.leave("")


def _explain(error: Exception, fault: Fault | None) -> None:
    if fault in (Fault.LOST, Fault.CONTENDED):
        raise Unavailable("The database was lost, or stayed locked. Try again.") from error
    if fault is Fault.NO_SCHEMA:
        raise SetupError(f"A table is missing ({error}). Run the migrations.") from error
