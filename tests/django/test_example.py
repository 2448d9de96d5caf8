import subprocess
import sys
from pathlib import Path


def test_the_example_pays_once_for_each_key():
    example = Path(__file__).parents[2] / "examples/django_payments.py"
    run = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines() == [
        "Receipt sent for payment 1",
        "First: {'id': 1, 'amount': 100}",
        "Retry: {'id': 1, 'amount': 100} replayed: true",
        "Another amount: Idempotency key reused",
        "Payments: 1",
        "Receipt sent for payment 2",
        "A crash and its retry made one more.",
    ]
