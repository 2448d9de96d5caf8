"""The schedule of attempts, on a clock of the test's own."""

import random

import pytest

from onceward import SendFailed
from onceward.hops.relay_policy import Policy


def attempts(policy, took_s, error=None):
    """When each attempt starts, until the event is parked."""
    now_s, starts = 0.0, []
    while True:
        starts.append(now_s)
        now_s += took_s
        delay_ms = policy.after(error or OSError(), len(starts), now_s, took_s).delay_ms
        if delay_ms is None:
            return starts
        now_s += delay_ms / 1000


@pytest.mark.parametrize("took_s", [0.001, 3, 10])
@pytest.mark.parametrize("seed", range(10))
def test_an_attempt_follows_soon_after_any_outage_of_under_a_minute(took_s, seed):
    random.seed(seed)
    starts = attempts(Policy.of(), took_s)
    for outage_s in range(61):
        assert min(start for start in starts if start >= outage_s) - outage_s <= 11


def test_attempts_thin_out_and_end_while_the_receiver_still_knows_the_id():
    starts = attempts(Policy.of(), 0.001)
    assert len(starts) < 250
    assert starts[-1] == pytest.approx(12 * 3600, abs=2)


def test_a_receivers_own_delay_is_honoured_up_to_ten_minutes():
    assert attempts(Policy.of(), 0, SendFailed("Busy.", retry_after=30))[1] == 30
    assert attempts(Policy.of(), 0, SendFailed("Busy.", retry_after=10**6))[1] == 600
