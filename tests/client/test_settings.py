"""Origins, options and waits. Nothing here opens a socket."""

import time
from datetime import timedelta
from email.utils import formatdate

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onceward.client import RetryTransport, key_of
from onceward.client.origins import parse_origins
from onceward.client.rules import backoff_s, retry_after_s
from onceward.core.errors import SetupError


def gets_a_key(origins, url):
    inner = httpx.MockTransport(lambda request: httpx.Response(201, json={}))
    transport = RetryTransport(origins=origins, deadline=timedelta(minutes=1), transport=inner)
    with httpx.Client(transport=transport) as client:
        return key_of(client.post(url)) is not None


@pytest.mark.parametrize(
    ("origins", "url"),
    [
        (["https://api.test/"], "https://api.test/pay?x=1"),
        (["\ufeff HTTPS://API.Test:443\r\n"], "https://api.test"),
        (["https://api.test."], "https://user:password@API.test:443"),
        ("https://api.test", "https://api.test"),
        (httpx.URL("http://api.test:8000"), "http://api.test:8000"),
        (["https://bücher.test"], "https://xn--bcher-kva.test"),
        (["http://[::1]:80"], "http://[::1]"),
        (["http://my_api"], "http://my_api"),
    ],
)
def test_origins_as_people_type_them(origins, url):
    assert gets_a_key(origins, url)


@pytest.mark.parametrize(
    "url",
    ["http://api.test", "https://api.test:8443", "https://api.test.b.test", "https://api.test@b.test"],
)
def test_near_misses_are_other_origins(url):
    assert not gets_a_key(["https://api.test"], url)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("api.test", "https://"),
        ("localhost:8000", "https://"),
        ("", "https://"),
        ("https://", "one host"),
        ("https://*.api.test", "wildcards"),
        ("https://a.test,https://b.test", "lists"),
        ("https://api.test/v1", "path"),
        ("https://api.test:99999", "port"),
        ("https://api.test:x", "not a URL"),
        ("https://user:hush@api.test", "credentials"),
        (None, "NoneType"),
    ],
)
def test_an_unclear_origin_is_refused_with_its_cause(entry, cause):
    with pytest.raises(SetupError) as raised:
        RetryTransport(origins=["https://ok.test", entry])
    fault = str(raised.value).partition(". Give")[0]
    assert fault.startswith("Entry 2")
    assert cause in fault
    assert "hush" not in fault


@pytest.mark.parametrize("value", [0, -1, None, "60", float("inf"), float("nan"), timedelta(0)])
@pytest.mark.parametrize("option", ["deadline", "max_body_bytes"])
def test_bad_options_are_refused(option, value):
    with pytest.raises(SetupError, match=option):
        RetryTransport(origins=[], **{option: value})


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (" 7 ", 7),
        ("1.5", 1.5),
        ("9" * 5000, float("inf")),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 37),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 37),
        ("Sun Nov  6 08:49:37 1994", 37),
        ("Sun, 06 Nov 1994 08:00:00 GMT", 0),
        *[(junk, 0) for junk in ("", "-1", "nan", "inf", "soon", "²")],
    ],
    ids=lambda value: str(value)[:30],
)
def test_retry_after_is_read_on_the_servers_clock(value, seconds):
    assert retry_after_s({"Retry-After": value, "Date": "Sun, 06 Nov 1994 08:49:00 GMT"}) == seconds


def test_without_a_date_header_our_clock_is_used():
    assert 500 < retry_after_s({"Retry-After": formatdate(time.time() + 600, usegmt=True)}) <= 600


def test_backoff_grows_to_a_cap_with_jitter():
    for attempts, ceiling_s in [(1, 0.1), (2, 0.2), (5, 1.6), (10_000, 5)]:
        waits = {backoff_s(attempts) for _ in range(50)}
        assert len(waits) > 40
        assert ceiling_s / 2 <= min(waits) <= max(waits) <= ceiling_s


def jumbles(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=9).map("".join)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(jumbles("Sun, ", "06 ", "Nov ", "1994 ", "08:49:37 ", "GMT", "+", "9" * 30, ":", "-", " "))
def test_any_retry_after_gives_a_wait(value):
    assert retry_after_s({"Retry-After": value, "Date": value}) >= 0


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(jumbles("api", ".", ":", "80", "[", "::1", "]", "@", "/", "%", "xn--", "ü"))
def test_any_origin_is_refused_or_round_trips(text):
    try:
        origins = parse_origins([f"https://{text}"])
    except SetupError:
        return
    assert parse_origins(map(str, origins)) == origins
