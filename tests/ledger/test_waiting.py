"""What clients are told while transfers wait for a lock."""

from concurrent.futures import ThreadPoolExecutor

from tests.ledger.served import locked, problem
from tests.support.processes import wait_until


def test_a_key_is_in_flight_from_the_moment_that_its_transfer_queues(alice, bob):
    alice.transfer(key="done").raise_for_status()

    def status(key, asker=alice):
        return asker.get(f"/idempotency-keys/{key}").status_code

    with ThreadPoolExecutor(3) as threads:
        with locked(alice.db, alice, "A"):
            sent = [threads.submit(alice.transfer, key=key) for key in ("done", "first", "second")]
            wait_until(lambda: status("first") != 404 and status("second") != 404)
            for key in ("first", "second"):
                problem(alice.get(f"/idempotency-keys/{key}"), 409, "in-flight")
            assert [status("done"), status("never"), status("first", bob)] == [200, 404, 404]
        assert [each.result().status_code for each in sent] == [201] * 3
    assert [status("first"), status("second")] == [200, 200]
