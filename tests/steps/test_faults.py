"""Lost connections and cancellations."""

import asyncio
import contextlib

import pytest

from onceward import OutcomeUnknown, Unavailable
from tests.library.drivers import effect
from tests.steps.payouts import WRITES, define, payout


@pytest.mark.parametrize("cut", ["cut_before", "cut_after"])
@pytest.mark.parametrize("driver", ["asyncpg-url", "psycopg-url"])
async def test_a_connection_cut_at_each_commit(once, database, provider, proxy, cut):
    network = proxy(database.url)
    run = define(await database.process(network.url, pool_size=1), payout(provider.charge), lease=600)
    for commit in range(5):
        sprung = getattr(network, cut)(b"COMMIT\0", skip=commit)
        with contextlib.suppress(OutcomeUnknown, Unavailable):
            await run(key=commit)
        assert sprung.is_set()
        # The worker lived, so nobody has to wait for its lease.
        assert (await run(key=commit, wait=30)).value == f"ch_{commit}"
    assert (len(provider.charges), await once.effects()) == (5, sorted(WRITES * 5))


@pytest.mark.parametrize("driver", ["asyncpg-url", "psycopg-url"])
async def test_an_outage_after_the_call_is_never_reported_as_nothing_done(database, provider, proxy):
    network = proxy(database.url)

    async def send(key):
        network.stop()
        return await provider.charge(key)

    with pytest.raises(OutcomeUnknown) as raised:
        await define(await database.process(network.url), payout(send))()
    assert isinstance(raised.value.__cause__, Unavailable)


@pytest.mark.parametrize(("lifetime", "state"), [(3600, "waiting"), (None, "parked")])
@pytest.mark.parametrize("driver", ["aiosqlite", "asyncpg"])
async def test_cancellation_during_a_call(once, lifetime, state):
    sending = asyncio.Event()

    async def send(key):
        sending.set()
        await asyncio.Future()

    running = asyncio.create_task(define(once, payout(send, key_lifetime=lifetime), lease=600)())
    await sending.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert [(each.state, each.call) for each in await once.unfinished()] == [(state, "send")]


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg", "sqlalchemy-pymysql"])
async def test_conflicting_transactions_run_again_without_their_calls(database, provider):
    once = await database.process(isolation="serializable", max_attempts=100)

    async def add(sql):
        ((amount,),) = await sql("SELECT amount FROM counters WHERE id = 1")
        await sql(f"UPDATE counters SET amount = {amount + 1} WHERE id = 1")

    async def body(op, payload):
        await op.call("send", provider.charge)
        await op.atomic("add", add)

    run = define(once, body)
    await asyncio.gather(*(run(key=key) for key in range(20)))
    assert (len(provider.requests), await once.sql("SELECT max(amount) FROM counters")) == (20, [(20,)])


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_step_that_rolls_itself_back_is_not_recorded(once, provider):
    async def undo(sql):
        await effect("reserve")(sql)
        await sql("ROLLBACK")

    async def body(op, payload):
        await op.call("send", provider.charge)
        await op.atomic("reserve", undo)

    with pytest.raises(Exception, match="ended Onceward's transaction"):
        await define(once, body)()
    assert [list(each.steps) for each in await once.unfinished()] == [["send"]]


@pytest.mark.parametrize("driver", ["asyncpg-url", "psycopg-url"])
async def test_a_burst_after_an_idle_spell_scans_no_table(once, database, provider):
    await once.sql("ANALYZE")
    scans = "SELECT sum(seq_scan), sum(n_tup_ins) FROM pg_stat_user_tables WHERE relname ~ 'leases|records'"
    busy = await database.process(pool_size=1)
    run = define(busy, payout(provider.charge))
    for key in range(20):
        await run(key=key)
    await busy.close()
    while (seen := (await once.sql(scans))[0])[1] < 60:
        await asyncio.sleep(0.05)
    assert seen[0] < 20  # building the indexes counts too
