"""The checker passes the transfer service, by the commands in its manual."""

import json
import os
import re
import subprocess
import sys

import httpx

from tests.check.slow import slow_down
from tests.support.processes import onceward_serve
from tests.support.programs import ROOT

ONCEWARD = [sys.executable, "-m", "onceward"]
EXAMPLES = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/checker.md").read_text(), re.DOTALL)


def add_tenant(name, database):
    command = [*ONCEWARD, "tenants", "add", name, "--db", database]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def open_accounts(url, api_key):
    with httpx.Client(
        base_url=url, headers={"Authorization": f"Bearer {api_key}"}, trust_env=False
    ) as client:
        for account in "AB":
            client.post("/accounts", json={"id": account, "balance": 500}).raise_for_status()


def run_example(example, port, environment):
    script = f'onceward() {{ "{sys.executable}" -m onceward "$@"; }}\n' + example.replace(":8000", f":{port}")
    script = script.replace("'onceward serve'", f"'\"{sys.executable}\" -m onceward serve --port {port}'")
    quick = {"ONCEWARD_JSON": "1", "ONCEWARD_SETTLE": "1ms", "ONCEWARD_KILLS": "4"}
    done = subprocess.run(
        ["sh", "-c", script], env=os.environ | environment | quick, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return {trial["name"]: trial["verdict"] for trial in json.loads(done.stdout)["trials"]}


def test_the_service_passes_every_trial(check, sqlite_url):
    alice, bob = add_tenant("alice", sqlite_url), add_tenant("bob", sqlite_url)
    environment = {"API_KEY": alice, "OTHER_API_KEY": bob, "ONCEWARD_DB": sqlite_url}
    running, killed = EXAMPLES
    with onceward_serve("--db", sqlite_url) as service:
        open_accounts(service.url, alice)
        open_accounts(service.url, bob)
        verdicts = run_example(running, service.port, environment)
        assert {name for name in verdicts if verdicts[name] != "passed"} == {"two-callers", "crash"}

        for effects in (None, "/transfers?limit=10"):
            options = ("-H", f"Authorization: Bearer {alice}")
            report = check(
                service.url, *options, data="from=A&to=B&amount=1", effects=effects, patience="30s"
            )
            assert (report["exit_code"], report.named("noted")) == (0, set()), report

    slow_down(sqlite_url.removeprefix("sqlite:///"), "ledger_transfers")
    assert set(run_example(killed, service.port, environment).values()) == {"passed"}
