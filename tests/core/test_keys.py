import enum
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onceward.core.errors import InvalidKey, SetupError
from onceward.core.keys import check_key, check_name, parse_key, quote, split_joined, unquote

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=500)


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ([], None),
        (["aBc"], "aBc"),
        (['"aBc"'], "aBc"),
        ([' \t"abc"\t '], "abc"),
        ([" a b "], "a b"),
        (['" a "'], " a "),
        ([r'"a\"b\\c"'], 'a"b\\c'),
        ([r'a"b\c'], 'a"b\\c'),
        (["'abc'"], "'abc'"),
        (["abc", '"abc"', " abc"], "abc"),
        (["k" * 255], "k" * 255),
        (['"' + "\\\\" * 255 + '"'], "\\" * 255),
    ],
)
def test_keys(values, key):
    assert parse_key(values) == key


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        *[([value], "empty") for value in ("", " \t", '""')],
        *[([value], "malformed") for value in ('"', '"abc', '"a"b"', '"a" b', r'"a\b"', r'"a\"', '"a\\')],
        *[([value], "malformed") for value in ("é", '"é"', "a\tb", "a\n", '"a"\n', "a\x00", "a\x7f")],
        (['"a", "b"'], "malformed|twice"),
        (["a", "b"], "twice"),
        (["a", "A"], "twice"),
        (["a", "a", ""], "twice"),
        (["a", '"a'], "twice"),
        (["k" * 256], "256 characters"),
        ([quote("k" * 256)], "256 characters"),
    ],
)
def test_refused_keys(values, cause):
    with pytest.raises(InvalidKey, match=cause):
        parse_key(values)


class Tenant(str, enum.Enum):  # noqa: UP042 - the str() of this kind is not its value
    ACME = "acme"


@pytest.mark.parametrize(
    ("value", "text"),
    [("é 1", "é 1"), (0, "0"), (UUID(int=1), "00000000-0000-0000-0000-000000000001"), (Tenant.ACME, "acme")],
)
def test_ids_as_stored(value, text):
    for stored in (check_key(value), check_name("scope", value)):
        assert type(stored) is str
        assert stored == text


@pytest.mark.parametrize("value", [None, True, 1.5, b"a", object(), "", "a\n", "\x00", "\ud800", "k" * 256])
def test_unfit_ids(value):
    with pytest.raises(InvalidKey):
        check_key(value)
    with pytest.raises(SetupError, match="scope"):
        check_name("scope", value)


def test_a_blank_scope_is_refused():
    with pytest.raises(SetupError):
        check_name("scope", "  ")


def read_string(text):
    """A Structured Field string, read a character at a time. None if it is not one."""
    rest, content = iter(text[1:]), ""
    for character in rest:
        if character == '"':
            return None if list(rest) else content
        if character == "\\":
            character = next(rest, None)
            if character not in ('"', "\\"):
                return None
        if not " " <= character <= "~":
            return None
        content += character
    return None


@seeded
@given(st.text('a"\\ \t\n~\x7fé', max_size=8), st.sampled_from(["", '"']))
def test_quoted_values_follow_the_grammar(middle, end):
    value = '"' + middle + end
    assert unquote(value) == read_string(value.rstrip(" \t"))


@seeded
@given(st.text(st.characters(min_codepoint=0x20, max_codepoint=0x7E), min_size=1, max_size=255))
def test_quoting_round_trips(key):
    assert parse_key([quote(key)]) == key


@seeded
@given(st.text('a!#~"\\, \t\n\x7fé', max_size=4), st.sampled_from([0, 250, 252, 255]))
def test_one_header_means_what_two_equal_ones_do(start, padding):
    def parsed(values):
        try:
            return parse_key(values)
        except InvalidKey as error:
            return str(error)

    value = start + "k" * padding
    assert parsed([value]) == parsed([value, value])


@seeded
@given(st.lists(st.text() | st.text('a"\\ '), min_size=1, max_size=3))
def test_any_header_gives_a_storable_key_or_invalid_key(values):
    try:
        key = parse_key(values)
    except InvalidKey:
        return
    assert 1 <= len(key) <= 255
    assert all(" " <= character <= "~" for character in key)
    assert all(parse_key([value]) == key for value in values)


@pytest.mark.parametrize(
    ("joined", "values"),
    [(None, []), ("a", ["a"]), ("a,b", ["a", "b"]), ('"a,b", "a,b"', ['"a,b"', ' "a,b"']), (",a", ["", "a"])],
)
def test_headers_that_a_wsgi_server_joined(joined, values):
    assert split_joined(joined) == values


@seeded
@given(st.text(alphabet='a,"\\ \t'))
def test_splitting_loses_nothing(joined):
    assert ",".join(split_joined(joined)) == joined


def test_an_enum_is_stored_by_its_value():
    assert check_name("scope", enum.IntEnum("Tenant", {"ACME": 7}).ACME) == "7"


def test_an_operation_has_at_most_128_characters():
    assert check_name("operation", "o" * 128)
    with pytest.raises(SetupError, match="128"):
        check_name("operation", "o" * 129)
