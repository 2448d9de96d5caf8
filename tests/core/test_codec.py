import enum
import sqlite3
from collections import OrderedDict, namedtuple
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from types import MappingProxyType
from uuid import UUID
from zoneinfo import ZoneInfo

import asyncpg
import msgspec
import pydantic
import pytest
import sqlalchemy
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.datastructures import Headers, QueryParams

from onceward.core.codec import decode, encode
from onceward.core.errors import ResultNotStorable
from onceward.core.fingerprint import fingerprint_payload

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def typed(value):
    """Equal only for the same types and digits: tells 1 from 1.0 and True, and lets nan equal nan."""
    if type(value) is dict:
        return "dict", [(typed(key), typed(item)) for key, item in value.items()]
    if type(value) in (list, tuple):
        return type(value).__name__, [typed(item) for item in value]
    if type(value) in (set, frozenset):
        return type(value).__name__, sorted(repr(typed(item)) for item in value)
    return type(value).__name__, hex(value) if type(value) is int else repr(value)


# Stored results depend on these. A failure here is fixed in the code, never in the test.
@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ({"b": [None, True, 1, 1.0, -0.0], "a": "é\x00"}, r'{"b":[null,true,1,1.0,-0.0],"a":"é\u0000"}'),
        ([2**63 - 1, -(2**63)], "[9223372036854775807,-9223372036854775808]"),
        ([2**63, -(2**64)], '[{"$int":"8000000000000000"},{"$int":"-10000000000000000"}]'),
        ([float("nan"), float("-inf")], '[{"$float":"nan"},{"$float":"-inf"}]'),
        ("a\ud800", '{"$str":"Ye2ggA=="}'),
        (b"\xfb\xff", '{"$bytes":"+/8="}'),
        ((1, ()), '{"$tuple":[1,{"$tuple":[]}]}'),
        ({"b", "a"}, '{"$set":["a","b"]}'),
        (frozenset({1}), '{"$frozenset":[1]}'),
        ({2: "a", None: "b"}, '{"$dict":[[2,"a"],[null,"b"]]}'),
        ({"\ud800": 1}, '{"$dict":[[{"$str":"7aCA"},1]]}'),
        ({"$uuid": "mine"}, '{"$dict":[["$uuid","mine"]]}'),
        ({"$uuid": "mine", "$set": 1}, '{"$uuid":"mine","$set":1}'),
        (UUID(int=255), '{"$uuid":"00000000-0000-0000-0000-0000000000ff"}'),
        (Decimal("10.50"), '{"$decimal":"10.50"}'),
        (date(2030, 1, 2), '{"$date":"2030-01-02"}'),
        (time(1, 2, 3, 4), '{"$time":"01:02:03.000004"}'),
        (datetime(2030, 1, 2, 3, 4), '{"$datetime":"2030-01-02T03:04:00"}'),
        (datetime(2030, 1, 2, tzinfo=UTC), '{"$datetime":"2030-01-02T00:00:00+00:00"}'),
        (timedelta(microseconds=-1), '{"$timedelta":[-1,86399,999999]}'),
    ],
    ids=lambda value: "set" if type(value) is set else ascii(value),  # each worker has its own order
)
def test_golden(value, stored):
    assert encode(value) == stored.encode()
    assert typed(decode(stored.encode())) == typed(value)
    assert typed(decode(memoryview(stored.encode()))) == typed(value)


zones = st.none() | st.integers(-86_399, 86_399).map(lambda seconds: timezone(timedelta(seconds=seconds)))
texts = st.text(max_size=4) | st.sampled_from(["$", "$dict", "$uuid", '"$', "\udc00", "\ud83d\ude00"])
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    texts,
    st.binary(max_size=4),
    st.uuids(),
    st.decimals().filter(lambda number: not number.is_snan()),
    st.dates(),
    (st.times(timezones=zones) | st.datetimes(timezones=zones)).map(lambda moment: moment.replace(fold=0)),
    st.timedeltas(),
)
keys = st.recursive(scalars, lambda inner: st.tuples(inner, inner) | st.frozensets(inner), max_leaves=3)
values = st.recursive(
    keys | st.sets(keys, max_size=3),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner),
        st.dictionaries(texts, inner, max_size=2),
        st.dictionaries(keys, inner, max_size=2),
    ),
    max_leaves=8,
)


@seeded
@given(values)
def test_round_trip(value):
    replayed = decode(encode(value))
    assert typed(replayed) == typed(value)
    assert fingerprint_payload(replayed) == fingerprint_payload(value)


def test_extremes():
    value = [-(10**50_000), 1e16, 5e-324, Decimal("sNaN"), timedelta.max, timedelta.min, datetime.max]
    assert typed(decode(encode(value))) == typed(value)


def test_a_named_zone_comes_back_as_its_offset():
    repeated_hour = datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    assert decode(encode(repeated_hour)).isoformat() == "2020-10-25T02:30:00+01:00"


@dataclass(frozen=True, slots=True)
class Money:
    amount: object


class Struct(msgspec.Struct, rename="camel"):
    net_amount: Money
    note: str | msgspec.UnsetType = msgspec.UNSET


class Model(pydantic.BaseModel, extra="allow"):
    amount: Decimal
    secret: str = pydantic.Field("hidden", exclude=True)


class State(enum.Enum):
    PAID = "paid"


class Masked(str):
    def __str__(self):
        return "***"


class Moment(datetime):
    def isoformat(self):
        return "soon"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Struct(Money(1)), {"net_amount": {"amount": 1}}),
        (Model(amount="1.0", more=Money(2)), {"amount": Decimal("1.0"), "more": {"amount": 2}}),
        (pydantic.RootModel[list[int]]([1]), [1]),
        (namedtuple("Pair", "a b")(1, 2), (1, 2)),
        (OrderedDict(b=1, a=MappingProxyType({})), {"b": 1, "a": {}}),
        (QueryParams("a=1&a=2"), {"a": ["1", "2"]}),
        (Headers({"a": "1"}), {"a": ["1"]}),
        ({State.PAID: [State.PAID, enum.IntEnum("Level", "LOW").LOW]}, {"paid": ["paid", 1]}),
        ({Masked("$set"): Masked("a")}, {"$set": "a"}),
        (Moment(2030, 1, 1), datetime(2030, 1, 1)),
        ([bytearray(b"a"), memoryview(b"b")], [b"a", b"b"]),
    ],
)
def test_objects_come_back_as_plain_data(value, expected):
    assert typed(decode(encode(value))) == typed(expected)


def test_rows_come_back_as_dicts():
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.connect() as conn:
        row = conn.exec_driver_sql("select 1 as id, 'k' as keys").one()
        ambiguous = conn.exec_driver_sql("select 1 as id, 2 as id").one()
    engine.dispose()
    with closing(sqlite3.connect(":memory:")) as conn:
        conn.row_factory = sqlite3.Row
        native = conn.execute("select 1 as id, 'k' as keys").fetchone()
    assert decode(encode([row, row._mapping, native])) == [{"id": 1, "keys": "k"}] * 3
    with pytest.raises(ResultNotStorable, match="columns"):
        encode(ambiguous)


async def test_asyncpg_records_come_back_as_dicts(postgres_url):
    conn = await asyncpg.connect(postgres_url)
    try:
        record = await conn.fetchrow("select $1::uuid as id, 1.50 as amount", UUID(int=1))
        ambiguous = await conn.fetchrow("select 1 as id, 2 as id")
    finally:
        await conn.close()
    assert typed(decode(encode(record))) == typed({"id": UUID(int=1), "amount": Decimal("1.50")})
    with pytest.raises(ResultNotStorable, match="columns"):
        encode(ambiguous)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), r"type object at result\. "),
        ({"lines": [0, Money(4242j)]}, r"type complex at result\.lines\[1\]\.amount\. "),
        ({"4242 4242": ValueError("4242")}, r"type ValueError at result\[\.\.\.\]\. "),
        ([pydantic.SecretStr("4242")], r"type SecretStr at result\[0\]"),
        (Money, "type type"),
        (iter([4242]), "type list_iterator"),
        ({"a": {Money(4242)}}, r"\(Money\).* at result\.a\. "),
        ({Money(4242): 1}, r"\(Money\)"),
        ({State.PAID: 4242, "paid": 2}, r"\(State, str\)"),
    ],
)
def test_refusals_name_the_type_and_place_but_not_the_value(value, message):
    with pytest.raises(ResultNotStorable, match=message) as refusal:
        encode(value)
    assert "4242" not in str(refusal.value)


def test_cycles_are_refused_and_shared_values_are_not():
    shared = [1]
    assert decode(encode([shared, shared])) == [[1], [1]]
    shared += [shared, shared]
    with pytest.raises(ResultNotStorable, match="list that is part of a cycle"):
        encode(shared)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {1: x}, lambda x: frozenset({x})])
def test_whatever_depth_is_written_can_be_read(wrap):
    value = UUID(int=1)
    for _ in range(128):
        value = wrap(value)
    assert decode(encode(value)) == value
    with pytest.raises(ResultNotStorable, match="128 levels"):
        encode(wrap(value))


@pytest.mark.parametrize("data", [b"", b"\x80\x04N.", b'{"$class":"os.system"}'])
def test_foreign_data_is_refused(data):
    with pytest.raises(ValueError, match="stored result"):
        decode(data)
