import os
import subprocess
import sys

from tests.support.programs import ROOT


def test_the_stripe_example_charges_each_order_once():
    command = [sys.executable, ROOT / "examples/stripe_checkout.py"]
    run = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "no_proxy": "127.0.0.1"})
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines() == [
        "paid: {'order': 1, 'state': 'succeeded', 'payment': 'pi_1'}",
        "paid: {'order': 1, 'state': 'succeeded', 'payment': 'pi_1'} (replayed)",
        "declined: {'order': 2, 'state': 'declined', 'payment': None}",
        "retried: unknown",
        "retried: {'order': 3, 'state': 'succeeded', 'payment': 'pi_2'}",
        "abandoned: unknown",
        "abandoned: {'order': 4, 'state': 'succeeded', 'payment': 'pi_3'} (replayed)",
        "forgotten: unknown",
        "forgotten: unknown",
        "forgotten: {'order': 5, 'state': 'succeeded', 'payment': 'pi_4'}",
        "Charged: [100, 300, 400, 500]",
    ]
