"""Every adapter must pass all of this. It is one module so that each pair's servers start once."""

import socket
import uuid

import httpx
import pytest

from tests.http.contract import BINARY
from tests.http.site import Intent, assert_fresh, assert_problem, assert_replays, is_replay
from tests.support.processes import HOST, wait_until

JSON = {"Content-Type": "application/json"}
on_servers = pytest.mark.databases("postgres", "mysql")


def eventually_answered(intent, **options):
    """Retries only while told to, as a client would."""

    def attempt():
        response = intent.send(**options)
        return "Retry-After" not in response.headers and [response]

    return wait_until(attempt, what="an answer")[0]


# Keys


@pytest.mark.parametrize("method", ["POST", "PATCH"])
def test_a_retry_gets_the_first_answer(intent, method):
    first = intent.send(method=method)
    assert_fresh(first)
    assert_replays(intent.send(method=method), first)
    assert (intent.runs, intent.effects) == (1, 1)


def test_another_process_replays_it(site, intent):
    first = intent.send()
    assert_replays(intent.send(to=site.second), first)


def test_quoted_bare_and_doubled_keys_are_one_key(intent):
    first = intent.send()
    for keys in ([f'"{intent.key}"'], [intent.key, intent.key], [intent.key, f'"{intent.key}"']):
        assert_replays(intent.send(keys=keys), first)


def test_keys_differ_by_case_and_trailing_space(intent):
    for key in (f"a{intent.key}", f"A{intent.key}", f'"a{intent.key} "'):
        assert_fresh(intent.send(keys=[key]))
    assert intent.effects == 3


def test_a_key_may_be_any_printable_text_of_255_characters(intent):
    key = f"{intent.key}'; -- %s :x \\".ljust(255, "k")
    first = intent.send(keys=[key])
    assert_fresh(first)
    assert_replays(intent.send(keys=[key]), first)


def test_unfit_keys_are_refused(intent):
    assert_problem(intent.send(keys=[]), 400, "missing-key")
    for keys in ([""], ['""'], ['"open'], ["k" * 256], ["a", "b"], ["é".encode()]):
        assert_problem(intent.send(keys=keys), 400, "invalid-key")
    assert intent.runs == 0


def test_requests_without_an_optional_key_all_run(intent):
    assert_fresh(intent.send(path="/optional", keys=[]))
    assert_fresh(intent.send(path="/optional", keys=[]))
    first = intent.send(path="/optional")
    assert_replays(intent.send(path="/optional"), first)
    assert intent.effects == 3


def test_an_expired_key_runs_again(intent):
    first = intent.send(path="/brief")
    wait_until(lambda: intent.send(path="/brief").content != first.content, what="the key to expire")
    assert intent.effects == 2


def test_an_unprotected_route_is_left_alone(intent):
    assert_fresh(intent.send(path="/open"))
    assert_fresh(intent.send(path="/open"))
    assert intent.send("write commit crash", path="/open", keys=[]).status_code == 500
    assert intent.effects == 3


# Scope


def test_callers_do_not_share_keys(intent):
    anns, bobs = intent.send(), intent.send(token="bob")
    assert_fresh(bobs)
    assert_replays(intent.send(token="ann-refreshed"), anns)
    assert_replays(intent.send(token="bob"), bobs)
    assert intent.effects == 2


def test_a_revoked_token_gets_no_replay(site, intent):
    token = uuid.uuid4().hex
    site.sql(f"INSERT INTO tokens VALUES ('{token}', 'cy')")
    assert_fresh(intent.send(token=token))
    site.sql(f"DELETE FROM tokens WHERE token = '{token}'")
    assert_fresh(intent.send(token=token), 401)


def test_authentication_comes_before_the_key(intent):
    for keys in ([], ['"open'], [intent.key]):
        assert_fresh(intent.send(token="stranger", keys=keys), 401)
    assert_fresh(intent.send())


def test_an_empty_scope_is_an_error(intent):
    assert intent.send(token="nobody").status_code == 500
    assert intent.runs == 0


def test_routes_share_an_operation_unless_they_name_one(intent):
    assert_fresh(intent.send())
    assert_problem(intent.send(path="/other"), 422, "key-reused")
    assert_fresh(intent.send(path="/named"))
    assert intent.effects == 2


def test_a_hook_can_forbid_a_replay(site, intent):
    first, switch = intent.send(path="/guarded"), site.marks / "replays-forbidden"
    switch.touch()
    try:
        assert_problem(intent.send(path="/guarded"), 403, "replay-forbidden")
    finally:
        switch.unlink()
    assert_replays(intent.send(path="/guarded"), first)


# Fingerprints


def test_a_reused_key_is_refused_and_the_original_still_replays(intent):
    first = intent.send()
    for change in ({"json": {"amount": 99}}, {"params": {"to": "bob"}}, {"method": "PATCH"}):
        assert_problem(intent.send(**change), 422, "key-reused")
    assert_replays(intent.send(), first)
    assert intent.effects == 1


def test_json_is_compared_by_meaning(intent):
    first = intent.send(content=b'{"a":{"x":"\\u0041","y":[1,2]},"n":9007199254740993}', headers=JSON)
    respelt = b'\xef\xbb\xbf{ "n": 9007199254740993,\r\n "a": {"y": [1, 2], "x": "A"} }'
    assert_replays(intent.send(content=respelt, headers=JSON), first)
    for other in (respelt.replace(b"1, 2", b"2, 1"), respelt.replace(b"993", b"992")):
        assert_problem(intent.send(content=other, headers=JSON), 422, "key-reused")


def test_forms_ignore_the_order_of_fields(intent):
    first = intent.send(data={"a": "1", "b": "2"})
    assert_replays(intent.send(data={"b": "2", "a": "1"}), first)
    assert_problem(intent.send(data={"a": "1", "b": "3"}), 422, "key-reused")


def test_multipart_ignores_its_boundary(intent):
    first = intent.send(files={"scan": ("scan.bin", BINARY)})
    assert_replays(intent.send(files={"scan": ("scan.bin", BINARY)}), first)
    assert_problem(intent.send(files={"scan": ("scan.bin", BINARY[1:])}), 422, "key-reused")


def test_volatile_fields_can_be_left_out(intent):
    first = intent.send(path="/volatile", json={"amount": 10, "sent_at": 1})
    assert_replays(intent.send(path="/volatile", json={"amount": 10, "sent_at": 2}), first)
    assert_problem(intent.send(path="/volatile", json={"amount": 11, "sent_at": 1}), 422, "key-reused")


def test_a_large_body_is_compared_like_a_small_one(intent):
    items = [{"a": number, "b": "x"} for number in range(20_000)]
    first = intent.send(json=items)
    assert_replays(intent.send(json=[dict(reversed(item.items())) for item in items]), first)
    assert_problem(intent.send(json=items[:-1]), 422, "key-reused")


def test_a_body_over_the_limit_is_refused(intent):
    assert_problem(intent.send(path="/small", content=b"x" * 1001), 413, "request-too-large")
    assert_fresh(intent.send(path="/small", content=b"x" * 1000))
    assert intent.runs == 1


# What is recorded


@pytest.mark.parametrize("body", ["", "body=none", "body=binary", "body=gzip"])
def test_a_replay_is_faithful_but_sets_no_cookie(intent, body):
    first, retry = intent.send(f"write commit {body}"), intent.send()
    assert first.is_success
    assert_replays(retry, first)
    for name in ("Location", "X-Run", "Content-Type", "Content-Encoding"):
        assert retry.headers.get(name) == first.headers.get(name)
    assert "Set-Cookie" in first.headers
    assert "Set-Cookie" not in retry.headers


@pytest.mark.parametrize("do", ["status=303", "status=402", "status=410", "refuse=404", "refuse=409"])
def test_redirects_and_refusals_that_depend_on_state_are_recorded(intent, do):
    first = intent.send(f"write {do}")
    assert_fresh(first, int(do[-3:]))
    assert_replays(intent.send(), first)
    assert intent.effects == 0


@pytest.mark.parametrize(
    "do",
    [
        "write refuse=400",
        "write status=422",
        "write status=429",
        "retry_after status=409",
        "write commit status=412",
        "write commit status=500",
        "write commit status=503",
    ],
)
def test_other_failures_roll_back_and_free_the_key(intent, do):
    assert_fresh(intent.send(do), int(do[-3:]))
    assert intent.effects == 0
    assert_fresh(intent.send())
    assert intent.effects == 1


def test_an_error_undoes_even_what_the_handler_committed(intent):
    assert intent.send("write commit crash").status_code == 500
    assert intent.effects == 0
    assert_fresh(intent.send())
    assert intent.effects == 1


def test_a_returned_4xx_keeps_committed_writes_and_is_recorded(intent):
    first = intent.send("write commit write status=400")
    assert_fresh(first, 400)
    assert_replays(intent.send(), first)
    assert intent.effects == 1


def test_a_raised_4xx_never_keeps_writes_without_a_record(site, intent):
    assert_fresh(intent.send("write commit write refuse=400"), 400)
    kept = site.pair.raising_keeps_commits
    assert intent.effects == kept
    assert is_replay(intent.send()) == kept
    assert intent.effects == 1


def test_a_4xx_marked_final_is_recorded(intent):
    first = intent.send("final status=400")
    assert_replays(intent.send(), first)


def test_the_recorded_statuses_can_be_changed(intent):
    assert_fresh(intent.send("status=404", "/picky"), 404)
    first = intent.send("status=418", "/picky")
    assert_fresh(first, 418)
    assert_replays(intent.send(path="/picky"), first)


def test_the_handlers_own_rollback_undoes_its_writes_and_keeps_the_key(intent):
    first = intent.send("write rollback write commit write rollback")
    assert_fresh(first)
    assert_replays(intent.send(), first)
    assert intent.effects == 1


@pytest.mark.parametrize("body", ["large", "stream"])
def test_an_answer_that_cannot_be_recorded_has_no_effect(intent, body):
    assert_problem(intent.send(f"write commit body={body}"), 500, "result-not-storable")
    assert intent.effects == 0
    assert_fresh(intent.send())


@pytest.mark.databases("postgres", "sqlite")
def test_no_success_goes_out_before_the_commit(intent):
    assert intent.send("write orphan commit").status_code == 500
    assert intent.effects == 0
    assert_fresh(intent.send())


def test_on_commit_hooks_run_once_and_only_after_a_commit(intent):
    intent.send("write commit hook crash")
    assert intent.count("hooked") == 0
    intent.send("write commit hook")
    intent.send("write commit hook")
    assert intent.count("hooked") == 1


# Races


def test_a_key_in_flight_is_409_where_its_caller_can_be_known(site, intent):
    if site.pair.database == "sqlite" and site.pair.name.startswith(("fastapi", "flask")):
        # Their authentication queries inside the transaction, for which the copy must wait its turn.
        with intent.held(path="/impatient") as first:
            copy = intent.start(path="/impatient")
        assert_replays(copy.result(), first.result())
        return
    with intent.held(path="/impatient") as first:
        busy = intent.send(path="/impatient")
        assert intent.effects == 0
    assert_problem(busy, 409, "in-flight")
    assert int(busy.headers["Retry-After"]) >= 1
    assert_fresh(first.result())
    assert_replays(intent.send(path="/impatient"), first.result())


@on_servers
def test_a_key_in_flight_elsewhere_is_409_even_after_the_handlers_rollback(site, intent):
    second = site.second
    with intent.held("write rollback write commit hold", "/impatient") as first:
        assert_problem(intent.send(path="/impatient", to=second), 409, "in-flight")
    assert_fresh(first.result())
    assert (intent.runs, intent.effects) == (1, 1)


@on_servers
def test_waiting_copies_leave_the_pool_free_and_then_replay(site, intent):
    with intent.held(path="/patient") as first:
        copies = [intent.start(path="/patient") for _ in range(5)]
        for _ in range(3):
            assert_fresh(Intent(site).send())
    for copy in copies:
        assert_replays(copy.result(), first.result())


def test_a_waiting_copy_runs_when_the_first_fails(intent):
    with intent.held("write commit hold crash", "/patient") as first:
        copy = intent.start(path="/patient")
    assert first.result().status_code == 500
    assert_fresh(copy.result())
    assert intent.effects == 1


def test_thirty_copies_over_two_processes_have_one_effect(site, intent):
    servers = [site.first, site.second] * 15
    answers = [copy.result() for copy in [intent.start(to=server) for server in servers]]
    answered = [each for each in answers if "Retry-After" not in each.headers]
    assert {each.status_code for each in answers} <= {201, 409, 503}
    assert sum(not is_replay(each) for each in answered) == 1
    assert len({each.content for each in answered}) == 1
    assert intent.effects == 1


def test_a_hundred_requests_on_a_pool_of_two_are_all_answered(intent):
    for answer in [intent.start(keys=[f"{intent.key}{number}"]) for number in range(100)]:
        assert_fresh(answer.result())
    assert intent.effects == 100


@on_servers
def test_a_serialization_failure_runs_the_whole_request_again(intent):
    assert_fresh(intent.send("write commit conflict=2"))
    assert (intent.runs, intent.effects) == (3, 1)


@on_servers
def test_endless_serialization_failures_are_503(intent):
    refused = intent.send("write commit conflict=1000")
    assert_problem(refused, 503, "unavailable")
    assert int(refused.headers["Retry-After"]) >= 1
    assert intent.effects == 0
    assert_fresh(intent.send())


# Preconditions


@pytest.fixture(params=[("etag", "ETag", "If-Match"), ("token", "X-Token", "X-Token")], ids=lambda p: p[0])
def edit(request, site, intent):
    """The arguments of a conditional edit of a new document."""
    kind, given_in, sent_in = request.param
    site.sql(f"INSERT INTO documents VALUES ('{intent.name}', 1)")
    condition = intent.send("read", "/open").headers[given_in]
    return {"do": f"edit={kind} write commit", "headers": {sent_in: condition}}


def test_a_precondition_is_required_checked_once_and_never_pinned(intent, edit):
    (header,) = edit["headers"]
    assert_problem(intent.send(edit["do"]), 428, "precondition-required")
    assert_problem(intent.send(edit["do"], headers={header: '"stale"'}), 412, "precondition-failed")
    first = intent.send(**edit)
    assert_fresh(first)
    assert_replays(intent.send(**edit), first)
    assert_replays(intent.send(edit["do"], headers={header: '"stale"'}), first)
    assert_problem(intent.send(**edit, keys=[f"{intent.key}-new"]), 412, "precondition-failed")
    assert intent.effects == 1


def test_of_concurrent_edits_under_one_precondition_one_commits(site, intent, edit):
    servers = enumerate([site.first, site.second] * 5)
    edits = [intent.start(**edit, to=server, keys=[f"{intent.key}{number}"]) for number, server in servers]
    assert sorted(each.result().status_code for each in edits) == [201] + [412] * 9
    assert intent.effects == 1


@on_servers
def test_a_serialization_failure_is_retried_under_the_original_precondition(intent, edit):
    assert_fresh(intent.send(f"{edit['do']} conflict=1", headers=edit["headers"]))
    assert (intent.runs, intent.effects) == (2, 1)


# External effects


def test_an_external_effects_commits_are_real_and_its_answer_is_replayed(site, intent):
    with intent.held(path="/external") as first:
        assert intent.effects == 1 or not site.pair.raising_keeps_commits  # or under ATOMIC_REQUESTS
        copies = [intent.start(path="/external") for _ in range(5)]
        assert_fresh(Intent(site).send(path="/external"))
    assert_fresh(first.result())
    for copy in copies:
        assert_replays(copy.result(), first.result())
    assert_problem(intent.send(path="/external", json={}), 422, "key-reused")
    assert_fresh(intent.send(path="/external", token="stranger"), 401)
    assert (intent.runs, intent.effects) == (1, 1)


@pytest.mark.parametrize("failure", ["crash", "status=502"])
def test_an_external_effect_that_failed_is_never_run_again_blindly(intent, failure):
    assert intent.send(f"write commit {failure}", "/external").status_code >= 500
    assert_problem(intent.send(path="/external"), 503, "outcome-unknown")
    assert intent.runs == 1


def test_an_external_handlers_unmet_precondition_is_its_answer(intent):
    first = intent.send("edit=etag", "/external")
    assert_problem(first, 428, "precondition-required")
    assert_replays(intent.send(path="/external"), first)
    assert intent.runs == 1


def test_an_external_handler_that_says_try_later_is_not_run_again(intent):
    assert_fresh(intent.send("write commit status=429", "/external"), 429)
    assert_problem(intent.send(path="/external"), 503, "outcome-unknown")
    assert intent.runs == 1


def test_many_external_effects_on_a_pool_of_two_are_all_answered(intent):
    for answer in [intent.start(path="/external", keys=[f"{intent.key}{number}"]) for number in range(30)]:
        assert_fresh(answer.result())
    assert intent.effects == 30


# Faults


@pytest.fixture
def second(site):
    """The second process, once it has replaced any connections that an earlier test cut."""
    server = site.second
    wait_until(lambda: Intent(site).send(to=server).is_success, what="the process to recover")
    return server


def test_a_client_that_hangs_up_after_the_write_causes_one_effect(site, intent):
    request = (
        f"POST /do HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer ann\r\nIdempotency-Key: {intent.key}\r\n"
        f"X-Name: {intent.name}\r\nX-Do: write commit hold\r\nContent-Length: 2\r\n\r\nhi"
    )
    with socket.create_connection((HOST, site.first.port)) as client:
        client.sendall(request.encode())
        wait_until(lambda: intent.count("held"))
    intent.release()
    assert eventually_answered(intent, content=b"hi").status_code == 201
    assert intent.effects == 1


def test_half_a_request_is_not_run(site, intent):
    request = (
        f"POST /do HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer ann\r\nIdempotency-Key: {intent.key}\r\n"
        f"X-Name: {intent.name}\r\nContent-Length: 8\r\n\r\namou"
    )
    with socket.create_connection((HOST, site.first.port), timeout=30) as client:
        client.sendall(request.encode())
        client.shutdown(socket.SHUT_WR)
        client.recv(1000)
    assert_fresh(intent.send(content=b"amount=1"))
    assert intent.runs == 1


@on_servers
@pytest.mark.parametrize(("cut", "committed"), [("cut_before", False), ("cut_after", True)])
def test_a_commit_without_an_answer_is_503_and_the_retry_finds_out(site, second, intent, cut, committed):
    with intent.held(to=second) as first:
        getattr(site.proxy, cut)(b"COMMIT")
    assert_problem(first.result(), 503, "outcome-unknown")
    assert int(first.result().headers["Retry-After"]) >= 1
    retry = eventually_answered(intent)
    assert (retry.status_code, is_replay(retry), intent.effects) == (201, committed, 1)


@on_servers
def test_a_connection_lost_inside_the_handler_is_503(site, second, intent):
    with intent.held("write commit hold write commit", to=second) as first:
        site.proxy.cut()
    assert_problem(first.result(), 503, "unavailable")
    assert_fresh(eventually_answered(intent))
    assert intent.effects == 1


@pytest.mark.parametrize(
    ("do", "committed"),
    [("write die", False), ("write commit die", False), ("write commit die_after_real_commit", True)],
)
def test_after_the_process_dies_the_retry_leaves_one_effect_at_once(second, intent, do, committed):
    doomed = second
    with pytest.raises(httpx.TransportError):
        intent.send(do, to=doomed)
    doomed.kill()
    retry = intent.send()
    assert (retry.status_code, is_replay(retry), intent.effects) == (201, committed, 1)


def test_bodies_and_credentials_stay_out_of_the_logs(site, intent):
    intent.send("write commit body=large", token="ann-refreshed", json={"card": "4242-secret"})
    assert "4242-secret" not in site.output
    assert "ann-refreshed" not in site.output
