import hashlib
import inspect
import json
import os
import subprocess
import sys
import tracemalloc
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal, localcontext
from fractions import Fraction
from http import HTTPStatus
from types import MappingProxyType
from urllib.parse import parse_qsl, quote, urlencode
from uuid import UUID

import httpx
import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onceward.core import canonical_json
from onceward.core.canonical_forms import MAX_FIELDS, MAX_PARTS
from onceward.core.errors import InvalidRequest
from onceward.core.fingerprint import Fingerprint, fingerprint_payload, fingerprint_request

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)

JSON = "application/json"
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=X"


def post(body, content_type=JSON, *, query=b"", exclude=()):
    body = body.encode() if isinstance(body, str) else body
    return fingerprint_request("POST", "/pay", query, content_type, body, exclude=exclude)


def version_1(preimage):
    return b"\x01" + hashlib.sha256(preimage).digest()


def as_kind(kind, content):
    return version_1(b"request 4:POST4:/pay0:%b:%b" % (kind, content))


def part(name, content, more=""):
    return f'Content-Disposition: form-data; name="{name}"{more}\r\n\r\n{content}'


def multipart(*parts, boundary="X"):
    return "".join(f"--{boundary}\r\n{each}\r\n" for each in parts) + f"--{boundary}--\r\n"


@pytest.fixture(params=["shortcut", "definition"])
def either_reader(request, monkeypatch):
    if request.param == "definition":
        monkeypatch.setattr(canonical_json, "_shortcut", lambda *args: None)


# Stored fingerprints depend on these. A failure here is fixed in the code, never in the test.


@pytest.mark.parametrize(
    ("body", "canonical"),
    [
        (' {"b": [1, {"d": null, "c": true}], "a": false} ', '{"a":false,"b":[1,{"c":true,"d":null}]}'),
        (
            "[-0, 0.0, -0e5, 1.0, 1E+2, 12.50, -0.001, 1e19, 1e20]",
            f"[0,0,0,1,100,125e-1,-1e-3,{10**19},1e20]",
        ),
        (f"[{-(2**63) - 1}, {2**63}, {10**19 - 1}]", f"[{-(2**63) - 1},{2**63},{10**19 - 1}]"),
        (f"[{2**64}, {10**20 - 1}, {10**20}, {10**20 + 1}]", f"[{2**64},{10**20 - 1},1e20,{10**20 + 1}e0]"),
        ("[1e400, 10e999999999999999999]", "[1e400,1e1000000000000000000]"),
        ("1.0E+1000000000000000000", "1.0E+1000000000000000000"),
        (r'"\u0041\/\u00E9\ud83d\ude00\u007f\u2028"', '"A/é😀\x7f\u2028"'),
        (r'"\u0022\u005c\u0008\u000c\u000a\u000d\u0009"', r'"\"\\\b\f\n\r\t"'),
        (r'"\u0000\u001F"', r'"\u0000\u001f"'),
        (r'"\uD800"', '"\ud800"'),
        (
            r'{"😀":1,"\uffff":2,"é":3,"a!":4,"a":5,"B":6,"\n":7,"":8}',
            '{"":8,"\\n":7,"B":6,"a":5,"a!":4,"é":3,"\uffff":2,"😀":1}',
        ),
        ('{"b":2,"a":[ ],"b":1,"a":{ }}', '{"a":[],"a":{},"b":2,"b":1}'),
    ],
    ids=ascii,
)
def test_golden_json(either_reader, body, canonical):
    assert post(body) == as_kind(b"json", canonical.encode(errors="surrogatepass"))


def test_golden_requests():
    assert fingerprint_request("patch", "/é", b"z=1&a=x+%79", "text/plain", b"hi") == version_1(
        b"request 5:PATCH3:/\xc3\xa914:1:a3:x y1:z1:1bytes:hi"
    )
    assert post("") == as_kind(b"bytes", b"")
    assert post("b=2&&a&b=1&c=%zz=", FORM) == as_kind(b"form", b"1:a0:1:b1:21:b1:11:c4:%zz=")
    body = multipart(part("f", "hi", '; filename="n"\r\nContent-Type: a/b'))
    head = b"19:content-disposition32:form-data;8:filename1:n4:name1:f12:content-type3:a/b"
    assert post(body, MULTIPART) == as_kind(b"multipart", b"1:f109:" + hashlib.sha256(b"hi").digest() + head)


@pytest.mark.parametrize(
    ("payload", "spelling"),
    [
        ({"b": [None, True, False], "a": "é", 1: ()}, "{n1;[]s1:as1:és1:b[NTF]}"),
        ([-7, 10**20, 12.5, 1e22, -0.0, Decimal("0.10")], "[n-7;n1e20;n125e-1;n1e22;n0;n1e-1;]"),
        ([float("nan"), float("-inf"), Decimal("sNaN"), Decimal("Infinity")], "[nnan;n-inf;nnan;ninf;]"),
        ({"b", "a", 3}, "<n3;s1:as1:b>"),
        (UUID(int=255), "u" + "0" * 30 + "ff"),
        (b"hi", "b" + hashlib.sha256(b"hi").hexdigest()),
        ([date(1, 1, 2), timedelta(seconds=-1), time(0, 0, 1, 5)], "[d2;p-1000000;t1000005;]"),
        (datetime(1, 1, 1), "m86400000000;"),
        (datetime(1, 1, 1, tzinfo=timezone(timedelta(hours=1))), "m82800000000Z;"),
    ],
)
def test_golden_payloads(payload, spelling):
    assert fingerprint_payload(payload) == version_1(b"payload " + spelling.encode())


# JSON


@pytest.mark.parametrize(
    "content_type",
    ["Application/JSON", " application/json ; charset=UTF-8", "application/vnd.api+JSON", "", FORM],
)
def test_json_is_recognised(content_type):
    assert post('\ufeff\r\n{ "b": 2,\t"a": "x y" }\n', content_type) == post('{"a":"x y","b":2}')


def test_other_media_types_are_bytes():
    assert post('{"a": 1}', "text/plain") == as_kind(b"bytes", b'{"a": 1}')
    assert post("1.0", "") == as_kind(b"bytes", b"1.0")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ('{"amount":10}', '{"amount":99}'),
        ("[1,2]", "[2,1]"),
        ("[9007199254740992]", "[9007199254740993]"),
        ("[0]", f"[{2**64}]"),
        ("[0.1]", "[0.1000000000000000000000000001]"),
        ("[1e400]", "[2e400]"),
        ("[1e-400]", "[0]"),
        ("1" * 5000, "1" * 4999 + "2"),
        ("1e" + "1" * 5000, "1e" + "1" * 4999 + "2"),
        ("[1]", '["1"]'),
        ("[1]", "[true]"),
        ('{"a":null}', "{}"),
        ('{"a":1,"a":2}', '{"a":2}'),
        ('{"a":1,"a":2}', '{"a":2,"a":1}'),
        (r'{"a":1,"\u0061":2}', '{"a":2}'),
        (r'{"a":1,"a":"\u003a"}', '{"a":":"}'),
        (r'{"a":1,"a":"\u003A"}', '{"a":":"}'),
        (r'"\ud800"', r'"\ud801"'),
        (r'"\ud800"', r'"\ufffd"'),
        (r'"\ud800"', b'"\xed\xa0\x80"'),
        ('"é"', '"e\u0301"'),
    ],
    ids=lambda text: ascii(text)[:30],
)
def test_different_json_differs(either_reader, one, other):
    assert post(one) != post(other)


@pytest.mark.parametrize(
    "body",
    [
        *rb'{ [1,] {"a":1,} {"a"} {1} ["a":1] [1} {"a":1] [} [1]] 1,2 [01] [1.] [.5] [-] [+1] [1e]'.split(),
        *rb'[NaN] [truex] "\x" "\u12" "a "a\" "a":1 [,] {}{}'.split(),
        *(b" ", b"[1 2]", b'"\n"', b'"\\\n"', b'"\xff"', b"[1]\x00", b"\x0c1", "[1]".encode("utf-16")),
    ],
)
def test_malformed_json_is_bytes(either_reader, body):
    assert post(body) == as_kind(b"bytes", body)


@pytest.mark.parametrize(("opener", "closer"), [("[", "]"), ('{"a":', "}"), (r'["]\"]\\",', "]")])
@pytest.mark.parametrize("spare_frames", [30, 100_000])
def test_nesting_limit_does_not_depend_on_the_stack(opener, closer, spare_frames):
    def nested(depth):
        return opener * depth + "1" + closer * depth

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + spare_frames)
    try:
        assert post(nested(128)) == as_kind(b"json", nested(128).encode())
        for depth in (129, 1_000_000):
            with pytest.raises(InvalidRequest, match="128 levels"):
                post(nested(depth))
    finally:
        sys.setrecursionlimit(limit)


def test_brackets_in_strings_and_siblings_are_not_nesting(either_reader):
    body = json.dumps(["[" * 500, *[[{}]] * 500], separators=(",", ":")).encode()
    assert post(body) == as_kind(b"json", body)


@pytest.mark.parametrize(
    ("exclude", "body", "rest"),
    [
        (["ts"], '{"ts":1,"a":{"ts":2}}', '{"a":{"ts":2}}'),
        ("ts", '{"ts":1,"t":2}', '{"t":2}'),
        (["a.ts"], '{"ts":1,"a":{"ts":2},"b":{"ts":3}}', '{"ts":1,"a":{},"b":{"ts":3}}'),
        (["a.ts"], '[{"a":[{"ts":1,"n":1},[{"ts":2}],3]}]', '[{"a":[{"n":1},[{}],3]}]'),
        (["a.b.c"], '{"a.b.c":1,"a.b":{"c":2},"a":{"b.c":3,"b":4}}', '{"a.b":{},"a":{"b":4}}'),
        (["a.ts", "a"], '{"a":{"n":1},"b":1}', '{"b":1}'),
        (["é"], r'{"\u00e9":1,"é":2}', "{}"),
    ],
)
def test_excluded_json_members(either_reader, exclude, body, rest):
    assert post(body, exclude=exclude) == post(rest)


number_literals = st.from_regex(
    r"-?(0|[1-9][0-9]{0,22})(\.[0-9]{1,22})?([eE][+-]?[0-9]{1,2})?", fullmatch=True
)
awkward_text = st.text('ab.:,"\\/[]{}\n\x00\x7fé😀', max_size=3) | st.text(max_size=3)
string_literals = st.builds(json.dumps, awkward_text, ensure_ascii=st.booleans()) | st.sampled_from(
    ['"a"', '"b"', r'"\u0061"', r'"\u003a"', r'"\ud800"', r'"\/"']
)
json_texts = st.recursive(
    st.sampled_from(["null", "true", "false", "1", "-0"]) | number_literals | string_literals,
    lambda inner: (
        st.lists(inner, max_size=4).map(lambda items: f"[ {', '.join(items)}]")
        | st.lists(st.tuples(string_literals, inner).map(" :".join), max_size=4).map(
            lambda members: f"{{{','.join(members)}\n}}"
        )
    ),
    max_leaves=12,
)


def meaning(text):
    """What the standard library reads, losing neither digits nor repeated names."""
    return json.loads(
        text,
        parse_int=Fraction,
        parse_float=Fraction,
        object_pairs_hook=lambda pairs: tuple(sorted(pairs, key=lambda pair: pair[0])),
    )


@seeded
@given(json_texts, st.sampled_from([(), (b"a",), (b"a.b", b"b.a")]))
def test_shortcut_agrees_with_the_definition(text, exclude):
    omit = canonical_json.omissions(frozenset(exclude))
    assert canonical_json._shortcut(text.encode(), omit) in (
        None,
        canonical_json._rewrite(text.encode(), omit),
    )


@seeded
@given(
    st.lists(json_texts | st.sampled_from(["1", "[2]", '{"a":3}', " ", "1],[2"]), min_size=2, max_size=8),
    st.integers(2, 40),
    st.sampled_from([(), ("a",)]),
)
def test_runs_of_a_long_array_agree_with_the_definition(items, run_bytes, exclude):
    body = '{"b":[' + ",".join(items) + '],"b":[[1,2],[3,4]]}'
    expected = post(body, exclude=exclude)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(canonical_json, "_RUN_BYTES", run_bytes)
        assert post(body, exclude=exclude) == expected


def test_an_array_whose_last_item_is_long():
    body = b'[1,"%b"]' % (b"x" * 100_000)
    assert canonical_json._rewrite(body, {}) == body


def test_nesting_limit_holds_inside_a_long_array():
    def body(depth):
        return b"[" * (depth - 1) + b"1,[1]," + b"1," * 100_000 + b"1" + b"]" * (depth - 1)

    assert canonical_json._rewrite(body(128), {}) == body(128)
    with pytest.raises(InvalidRequest):
        post(body(129))


def test_ordinary_json_takes_the_shortcut():
    assert canonical_json._shortcut(rb'{"at": "12:00", "n": [1, 2.5], "memo": "\"caf\u00e9\"\n"}', {})


@seeded
@given(json_texts)
def test_canonical_json_loses_nothing(text):
    canonical = canonical_json.canonical_json(text.encode(), {})
    assert repr(meaning(canonical.decode(errors="surrogatepass"))) == repr(meaning(text))


@seeded
@given(number_literals, st.integers(0, 25))
def test_a_number_is_its_value(literal, zeros):
    sign, digits, exponent = Decimal(literal).as_tuple()
    padded = Decimal((sign, digits + (0,) * zeros, exponent - zeros))
    assert post(literal) == post(f"{padded:e}") == post(f"{padded:f}")


@seeded
@given(json_texts, st.integers(0, 200), st.integers(0, 2), st.text('[]{}",:\\ 0e.-', max_size=2))
def test_damaged_json_is_bytes_exactly_when_it_does_not_parse(text, at, cut, insert):
    at %= len(text)
    body = (text[:at] + insert + text[at + cut :]).encode()
    try:
        json.loads(body.decode())
    except ValueError:
        assert post(body) == as_kind(b"bytes", body)
    else:
        assert post(body) == as_kind(b"json", canonical_json._rewrite(body, {}))


# Forms, queries and multipart

form_fields = st.lists(st.tuples(st.text("ab&= é", max_size=2), st.text("12&=+% é", max_size=3)), max_size=5)


@seeded
@given(form_fields)
def test_forms_ignore_spelling_and_the_order_of_names(fields):
    one = urlencode(fields).encode()
    other = urlencode(sorted(fields, key=lambda field: field[0], reverse=True), quote_via=quote).encode()
    assert post(one, FORM) == post(other, FORM)
    assert post("", query=one) == post("", query=other)


@seeded
@given(st.text("ab&=+%2F6;", min_size=1, max_size=16))
def test_forms_are_read_as_the_standard_library_reads_them(text):
    fields = parse_qsl(text, keep_blank_values=True, encoding="latin-1")
    assert post(text, FORM) == post("&" + urlencode(fields, encoding="latin-1"), FORM)


def test_long_escaped_values():
    assert post("a=" + "%41b" * 100_000, FORM) == post("a=" + "Ab" * 100_000, FORM)


def test_different_forms_differ():
    texts = ["a=1&a=2", "a=2&a=1", "a=1", "a=1&a=1", "a=1%26a=2", "a%3D1", "a=+", "a=%2B", "a=%ff", "a=%fe"]
    found = [post(text, FORM) for text in texts] + [post("", query=text.encode()) for text in texts]
    assert len(set(found)) == len(found)


def test_nothing_slides_between_method_path_query_and_body():
    requests = [
        ("POST", "/a", b"", b""),
        ("PATCH", "/a", b"", b""),
        ("POST/", "a", b"", b""),
        ("POST", "/A", b"", b""),
        ("POST", "/a/", b"", b""),
        ("POST", "/\udcff", b"", b""),
        ("POST", "/", b"a", b""),
        ("POST", "/", b"", b"a"),
    ]
    found = {fingerprint_request(method, path, query, "", body) for method, path, query, body in requests}
    assert len(found) == len(requests)


def test_excluded_fields_and_parts():
    assert post("ts=1&a=1&t%73=2", FORM, query=b"ts=3", exclude=["ts"]) == post("a=1", FORM)
    stamped = multipart(part("ts", 1), part("a", 1))
    assert post(stamped, MULTIPART, exclude=["ts"]) == post(multipart(part("a", 1)), MULTIPART)


@seeded
@given(
    st.dictionaries(awkward_text.filter(bool), st.binary(max_size=20) | st.just(b"\r\n--\r\n"), min_size=1)
)
def test_multipart_from_a_real_client(files):
    def sent(items):
        request = httpx.Request("POST", "http://test/", files=items)  # Picks a random boundary.
        return post(request.read(), request.headers["content-type"])

    items = list(files.items())
    assert sent(items) == sent(items[::-1]) != sent([(name, data + b"\n") for name, data in items])


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (multipart(part("a", 1), boundary="b;c d"), 'Multipart/Form-Data; charset=utf-8; BOUNDARY="b;c d";'),
        ("preamble\r\n" + multipart(part("a", 1)) + "epilogue", MULTIPART),
        (multipart(part("a", 1)).replace("\r\n", "\n").rstrip(), MULTIPART),
        ("--X \r\ncontent-disposition:Form-Data;NAME=a\r\n\r\n1\r\n--X--", MULTIPART),
    ],
)
def test_multipart_spellings(body, content_type):
    assert post(body, content_type) == post(multipart(part("a", 1)), MULTIPART)


def test_different_multipart_differs():
    bodies = [
        multipart(),
        multipart(part("a", "")),
        multipart(part("a", "\r\n")),
        multipart(part("a", 1)),
        multipart(part("b", 1)),
        multipart(part("a", 1, '; filename="x"')),
        multipart(part("a", 1, '; filename="y"')),
        multipart(part("a", 1, "\r\nContent-Type: text/csv")),
        multipart(part("a", 1), part("a", 2)),
        multipart(part("a", 2), part("a", 1)),
        multipart("\r\n1", "\r\n2"),
        multipart("\r\n2", "\r\n1"),
    ]
    assert len({post(body, MULTIPART) for body in bodies}) == len(bodies)
    assert all(post(body, MULTIPART) != as_kind(b"bytes", body.encode()) for body in bodies)


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (multipart(part("a", 1)), "multipart/form-data"),
        (multipart(part("a", 1)), "multipart/form-data; boundary=Y"),
        (multipart(part("a", 1)), MULTIPART + "; boundary=Y"),
        (multipart(part("a", 1))[:-4], MULTIPART),
        (multipart(part("a", 1)) * 2, MULTIPART),
        (multipart(part("a", "\r\n--Xtra")), MULTIPART),
        (multipart(part("a", 1, '; name="b"')), MULTIPART),
        (multipart(part("a", 1, "\r\nno colon")), MULTIPART),
        (multipart(part("a", 1, "\r\nh: v" * 16)), MULTIPART),
        (multipart(part("a", 1, "; p=v" * 16)), MULTIPART),
        (multipart(part("a" * 17_000, 1)), MULTIPART),
    ],
    ids=lambda text: text[:20],
)
def test_malformed_multipart_is_bytes(body, content_type):
    assert post(body, content_type) == as_kind(b"bytes", body.encode())


@seeded
@given(st.lists(st.sampled_from(["--X", "--", "\r\n", "\n", "\r", "h:v", '"', ";", part("a", "")])))
def test_multipart_fuzz_never_drops_content(pieces):
    def with_content(content):
        return post(multipart(part("a", "".join(pieces) + content)), MULTIPART)

    assert with_content("1") != with_content("2")


def test_limits_on_fields_and_parts():
    assert post("&".join(["a"] * MAX_FIELDS), FORM) == as_kind(b"form", b"1:a0:" * MAX_FIELDS)
    with pytest.raises(InvalidRequest, match="100000 fields"):
        post("&".join(["a"] * (MAX_FIELDS + 1)), FORM)
    post(multipart(*[part("a", 1)] * MAX_PARTS), MULTIPART)
    with pytest.raises(InvalidRequest, match="10000 parts"):
        post(multipart(*[part("a", 1)] * (MAX_PARTS + 1)), MULTIPART)


def test_a_large_upload_is_not_copied():
    body = multipart(part("a", "x" * 10_000_000)).encode()
    tracemalloc.start()
    try:
        post(body, MULTIPART)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


# Payloads


@dataclass
class Charge:
    amount: int


class ChargeStruct(msgspec.Struct):
    amount: int


class ChargeModel(pydantic.BaseModel):
    amount: int = pydantic.Field(exclude=True)


@pytest.mark.parametrize(
    "alike",
    [
        [{"amount": 1}, Charge(1), ChargeStruct(1), ChargeModel(amount=1), MappingProxyType({"amount": 1})],
        [{"a": 1, 2: {"x": 1, "y": 2}}, {2: {"y": 2, "x": 1}, "a": 1}],
        [200, 200.0, Decimal("200.00"), Decimal("2E+2"), HTTPStatus.OK],
        [10**5000, Decimal("1e5000")],
        [[1, 2], (1, 2)],
        [{1, 2}, frozenset({2, 1})],
        [b"a", bytearray(b"a"), memoryview(b"a")],
        [datetime(2030, 1, 1, tzinfo=UTC), datetime(2030, 1, 1, 2, tzinfo=timezone(timedelta(hours=2)))],
    ],
)
def test_equal_payloads(alike):
    assert len(set(map(fingerprint_payload, alike))) == 1


def test_different_payloads():
    payloads = [
        *(None, True, False, 0, 1, "1", b"1", "", b"", "N", "\ud800", "\ud801", "😀", "\ud83d\ude00"),
        *([], {}, set(), [[]], [1, 2], [2, 1], [12], {1, 2}, {1: 2}, {"1": 2}, ["a", "b"], ["as1:b"]),
        *(2**53, 2**53 + 1, 10**5000, 10**5000 + 1, 0.1, Decimal("0.1" + "0" * 40 + "1")),
        *(date(2030, 1, 1), datetime(2030, 1, 1), datetime(2030, 1, 1, tzinfo=UTC), time(), timedelta()),
        *(UUID(int=1), str(UUID(int=1))),
    ]
    assert len(set(map(fingerprint_payload, payloads))) == len(payloads)


payloads = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 12) | st.text("sn1:;[]N", max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("s1:", max_size=2), inner, max_size=3)
    ),
    max_leaves=5,
)


@seeded
@given(st.lists(payloads, min_size=2, max_size=8))
def test_payloads_match_exactly_when_their_json_does(values):
    pairs = {(json.dumps(value, sort_keys=True), fingerprint_payload(value)) for value in values}
    assert len(pairs) == len({text for text, _ in pairs}) == len({found for _, found in pairs})


def test_payloads_do_not_depend_on_the_process():
    code = "import onceward.core.fingerprint as f; print(f.fingerprint_payload(set('abcdefgh')).hex())"
    for seed in "12":
        output = subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        assert output.decode().strip() == fingerprint_payload(set("abcdefgh")).hex()
    expected = fingerprint_payload(Decimal("1.2345E+30"))
    with localcontext(prec=2, capitals=0):
        assert fingerprint_payload(Decimal("1.2345E+30")) == expected


def test_a_fingerprint_stands_for_itself():
    for found in (post("{}"), fingerprint_payload({})):
        assert type(found) is Fingerprint
        assert fingerprint_payload(found) is found
        assert fingerprint_payload(bytes(found)) != found


def test_unfit_payloads_are_refused():
    with pytest.raises(InvalidRequest, match=r"type object at payload\.lines\[1\]\."):
        fingerprint_payload({"lines": [1, object()]})
    cycle = Charge(0)
    cycle.amount = [cycle, cycle]
    with pytest.raises(InvalidRequest, match="cycle"):
        fingerprint_payload(cycle)
    deepest = json.loads("[" * 128 + "]" * 128)
    assert fingerprint_payload(deepest) == version_1(b"payload " + b"[" * 128 + b"]" * 128)
    with pytest.raises(InvalidRequest, match="128 levels"):
        fingerprint_payload([deepest])
