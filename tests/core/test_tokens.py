from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onceward import PreconditionFailed, PreconditionRequired, Preconditions, SetupError

SIGNER = Preconditions([b"secret"])
TOKEN = SIGNER.token({"a": 1, "b": 2}, scope="alice", purpose="transfer")
ETAG = SIGNER.etag(7, 3, scope="alice")


def test_tokens_and_tags_survive_upgrades():
    assert (TOKEN, ETAG) == ("78XEJ4a9Z40x36aBdS4WHPUkoGgk6wHt", '"y942scsX4KPsmEBTOpaqzpIAc_j9AxkW"')


@pytest.mark.parametrize("token", [TOKEN, f'"{TOKEN}"', f" {TOKEN}\t"])
def test_a_token_holds_bare_or_quoted_in_any_order(token):
    assert SIGNER.check_token(token, {"b": 2, "a": 1}, scope="alice", purpose="transfer") is None


@pytest.mark.parametrize(
    "change",
    [
        {"versions": {"a": 2, "b": 1}},
        {"versions": {"a": 1}},
        {"versions": {"a": 1, "b": 2, "c": 1}},
        {"versions": {"a": 1, "b": 3}},
        {"scope": "bob"},
        {"scope": "alicet", "purpose": "ransfer"},
        {"purpose": "refund"},
        {"token": ""},
        {"token": "é"},
        {"token": TOKEN[:-1]},
        {"token": Preconditions([b"other"]).token({"a": 1, "b": 2}, scope="alice", purpose="transfer")},
    ],
)
def test_any_change_fails_a_token(change):
    right = {"token": TOKEN, "versions": {"a": 1, "b": 2}, "scope": "alice", "purpose": "transfer"}
    with pytest.raises(PreconditionFailed):
        SIGNER.check_token(**right | change)


@pytest.mark.parametrize("versions", [{}, {"a": None}, {1: 1, "1": 2}, {"a": object()}])
def test_versions_that_protect_nothing_are_refused(versions):
    with pytest.raises(SetupError):
        SIGNER.token(versions, scope="alice", purpose="transfer")


@pytest.mark.parametrize("value", [ETAG, "*", " * ", f'"a,b", {ETAG}', f', W/"x" ,,{ETAG} ,'])
def test_if_match_passes(value):
    assert SIGNER.check_etag(value, "7", 3, scope="alice") is None


@pytest.mark.parametrize(
    "value", ["", f"W/{ETAG}", ETAG.strip('"'), '"other"', f"*, {ETAG}", f"{ETAG}{ETAG}"]
)
def test_if_match_fails(value):
    with pytest.raises(PreconditionFailed):
        SIGNER.check_etag(value, 7, 3, scope="alice")


@pytest.mark.parametrize(("value", "version"), [("*", None), (ETAG, None), (ETAG, 4)])
def test_if_match_fails_for_a_missing_or_changed_resource(value, version):
    with pytest.raises(PreconditionFailed):
        SIGNER.check_etag(value, 7, version, scope="alice")


def test_a_missing_condition_is_refused_unless_it_is_optional():
    SIGNER.check_etag(None, 7, 3, scope="alice", required=False)
    with pytest.raises(PreconditionRequired):
        SIGNER.check_etag(None, 7, 3, scope="alice")
    with pytest.raises(PreconditionRequired):
        SIGNER.check_token(None, {"a": 1}, scope="alice", purpose="transfer")


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(['"', "W/", ",", " ", "\t", "*", ETAG]) | st.text(max_size=2)).map("".join))
def test_no_other_value_matches_or_crashes(value):
    with suppress(PreconditionFailed):
        SIGNER.check_etag(value, 7, 3, scope="alice")
        assert ETAG in value or value.strip(" \t") == "*"
