import itertools
import random
import tracemalloc

import pytest

from onceward import Answer, AsyncOnceward, InFlight, InvalidKey, KeyReused, ResultErased, SetupError
from onceward.db.keys import KeyScan
from tests.databases.engines import KEY, effect, holding
from tests.operators.records import complete, put_in_state, stop_purging

NAMES = ["a", "A", "a ", "ab", "é", "100%", "o'", ":key"]


def identities(keys):
    return [(key.scope, key.operation, key.key) for key in keys]


def test_every_search_gives_each_match_once(once, engine, small_slices):
    rng = random.Random(1)
    stored = rng.sample(list(itertools.product(NAMES[:4], NAMES[2:6], NAMES)), 60)
    complete(once, stored)
    states = {"A": "expired", "ab": "in-flight", "é": "parked"}
    for key, state in states.items():
        put_in_state(engine, key, state)
    choices = [None, "a "], [None, "ab", "absent"], [None, "A", "o'"], [None, "completed", *states.values()]
    for wanted in itertools.product(*choices):
        rows = [(*identity, states.get(identity[2], "completed")) for identity in stored]
        expected = [row for row in rows if all(w in (None, got) for w, got in zip(wanted, row, strict=True))]
        found = once.list_keys(**dict(zip(("scope", "operation", "key", "state"), wanted, strict=True)))
        assert sorted((key.scope, key.operation, key.key, key.state) for key in found) == sorted(expected)


@pytest.mark.parametrize("state", [None, "completed"])
def test_writes_during_a_listing_hide_no_lasting_key(once, engine, small_slices, state):
    lasting = [("s", "o", f"{number:02}") for number in range(0, 40, 2)]
    complete(once, lasting + [("s", "o", f"{number:02}gone") for number in range(40)])
    seen = []
    for number, key in enumerate(once.list_keys(state=state)):
        seen += identities([key])
        engine.query(f"DELETE FROM onceward_records WHERE idempotency_key = '{number:02}gone'")
        complete(once, [("s", "o", f"{number * 7 % 40:02}new")])
    assert [identity for identity in seen if identity in lasting] == lasting


def test_answers_are_read_only_when_asked_for(once):
    complete(once, [KEY.values()], Answer(201, [], b"made"))
    (plain,), (full,) = once.list_keys(), once.list_keys(values=True)
    assert (plain.value, full.value) == (None, Answer(201, [], b"made"))
    assert plain.result_bytes > len(b"made")
    assert (plain.expires_at - plain.completed_at).total_seconds() == 86400


def test_a_listing_waits_for_no_writer(once):
    complete(once, [("s", "o", "done")])
    with holding(once):
        assert identities(once.list_keys()) == [("s", "o", "done")]


def test_ten_times_the_keys_take_no_more_memory(once, monkeypatch):
    monkeypatch.setattr("onceward.db.keys.SLICE_ROWS", 100)

    def peak_bytes(scope, count):
        for start in range(0, count, 500):
            complete(once, [(scope, "o", number) for number in range(start, start + 500)])
        tracemalloc.start()
        try:
            assert sum(1 for _ in once.list_keys(scope=scope)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes("few", 500) * 3 > peak_bytes("many", 5000)


ROWS_READ = {
    "mysql": "SHOW SESSION STATUS LIKE 'Handler_read_next'",
    "postgresql": "SELECT 1, pg_stat_get_xact_tuples_returned('onceward_records_pkey'::regclass)"
    " + pg_stat_get_xact_tuples_returned('onceward_records'::regclass)",
}


@pytest.mark.parametrize("engine", ["postgres", "mysql"], indirect=True)
def test_no_slice_reads_the_records_before_it(once, engine, monkeypatch):
    for start in range(0, 5000, 1000):
        complete(once, [("s", "o", number) for number in range(start, start + 1000)])
    fetch, reads = KeyScan._fetch, []

    async def counted(scan, link):
        ((_, before),) = await link.fetch(ROWS_READ[engine.kind])
        found = await fetch(scan, link)
        ((_, after),) = await link.fetch(ROWS_READ[engine.kind])
        reads.append(int(after) - int(before))
        return found

    monkeypatch.setattr(KeyScan, "_fetch", counted)
    monkeypatch.setattr("onceward.db.keys.SLICE_ROWS", 100)
    for within in ({}, {"scope": "s"}, {"scope": "s", "operation": "o"}):
        assert len(list(once.list_keys(**within))) == 5000
        assert list(once.list_keys(**within, state="parked")) == []
        assert 100 <= max(reads) < 500, within


def test_an_erased_key_still_blocks_a_repeat_until_it_expires(once, engine):
    once.run(effect("first"), **KEY, payload=1)
    expires_at = once.look_up(**KEY).expires_at
    assert (once.erase(**KEY), once.erase(**KEY), once.erase(**KEY | {"key": "K"})) == (True, False, False)
    assert engine.query("SELECT result FROM onceward_records") == [(None,)]
    assert (once.look_up(**KEY).state, once.look_up(**KEY).expires_at) == ("erased", expires_at)
    with pytest.raises(ResultErased):
        once.run(effect("repeat"), **KEY, payload=1)
    with pytest.raises(KeyReused):
        once.run(effect("other"), **KEY, payload=2)
    assert engine.query("SELECT name FROM effects") == [("first",)]
    put_in_state(engine, "k", "expired")
    assert once.purge() == 1


def test_erasing_a_scope_reaches_all_of_its_answers_and_nothing_else(once, engine, small_slices):
    stop_purging(once)
    complete(once, itertools.product(NAMES[:3], NAMES[:3], NAMES))
    for key, state in {"A": "expired", "ab": "in-flight", "é": "parked"}.items():
        put_in_state(engine, key, state)
    rows = (
        "SELECT scope, operation, idempotency_key, state, length(result), expires_at_ms FROM onceward_records"
    )
    expected = {
        (*row[:3], "erased", None, row[5]) if row[0] == "a" and row[3] == "completed" else row
        for row in engine.query(rows)
    }
    counts = []
    assert once.erase_scope("a", progress=counts.append) == 18 == counts[-1]
    assert len(counts) > 3 and set(engine.query(rows)) == expected
    assert once.erase_scope("a") == 0


def test_unfinished_work_is_not_erased(once, engine):
    complete(once, [KEY.values()])
    put_in_state(engine, "k", "parked")
    with pytest.raises(InFlight, match="unfinished"):
        once.erase(**KEY)
    assert once.look_up(**KEY).state == "parked"


def test_erasing_inside_protected_work_commits_with_it(once):
    complete(once, [KEY.values()])
    with pytest.raises(ZeroDivisionError):
        once.atomic(lambda connection: once.erase(**KEY) / 0)
    assert once.look_up(**KEY).state == "completed"
    assert once.run(lambda connection: once.erase(**KEY), **KEY | {"key": "forget"}).value
    assert once.look_up(**KEY).state == "erased"


def test_a_missing_name_never_means_everything(once):
    complete(once, [KEY.values()])
    with pytest.raises(SetupError, match="scope"):
        once.erase_scope(None)
    with pytest.raises(InvalidKey):
        once.erase(**KEY | {"key": None})
    with pytest.raises(SetupError, match="scop"):
        once.list_keys(scop="s")
    with pytest.raises(SetupError, match="state must be"):
        once.list_keys(state="done")
    assert once.look_up(**KEY).state == "completed"


async def test_the_async_methods_agree(once, engine, small_slices):
    stored = [("s", "o", str(number)) for number in range(9)]
    complete(once, stored)
    async with AsyncOnceward(engine.url) as other:
        assert await other.erase(scope="s", operation="o", key=0)
        assert identities([key async for key in other.list_keys(state="completed")]) == stored[1:]
        assert await other.erase_scope("s") == 8
