import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onceward.check.body import guess_content_type, reference_field, reordered, with_other_amount

DOCUMENTS = st.recursive(
    st.none() | st.integers() | st.text() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["amount", "to", "n", ""]), inner),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("body", "changed"),
    [
        (b'{"from":1,"amount":9007199254740993}', b'{"from":1,"amount":9007199254740994}'),
        (b'{"amount":{"value":"9.99"}}', b'{"amount":{"value":"10.00"}}'),
        (b'{"lines":[{"price_id":4,"unitPrice":0.05}]}', b'{"lines":[{"price_id":4,"unitPrice":0.06}]}'),
        (b"to=7&amount=5", b"to=7&amount=6"),
        (b'{"from":1,"to":2}', None),
        (b"<pay/>", None),
    ],
)
def test_another_amount(body, changed):
    assert with_other_amount(body) == changed


def test_reordering_keeps_lists_in_order():
    assert reordered(b'{"a":[1,{"x":1,"y":2.50}],"b":0}') == b'{"b":0,"a":[1,{"y":2.50,"x":1}]}'
    assert reordered(b"a[]=1&a[]=2&b=3") == b"b=3&a[]=1&a[]=2"
    assert reordered(b'{"a": [1, 2]}') is None


@settings(derandomize=True, deadline=None, database=None)
@given(DOCUMENTS)
def test_reordering_keeps_the_meaning_and_a_change_does_not(document):
    body = json.dumps(document).encode()
    assert json.loads(reordered(body) or body) == document
    if changed := with_other_amount(body):  # as floats, amounts a last digit apart may be equal
        assert json.loads(changed, parse_float=Decimal) != json.loads(body, parse_float=Decimal)


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary() | st.text('{}[]":,=&%1.eamount\\').map(str.encode))
def test_any_bytes_are_taken_or_left(body):
    variants = (reordered(body), with_other_amount(body), reference_field(body))
    assert guess_content_type(body) or variants == (None, None, None)
