"""The transfer service as a contestant, set up and read through its public commands and API."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import httpx

from bench.harness import Settings, Stage
from bench.transfers import OPENING_BALANCE, Row, TransferServer
from tests.support.processes import onceward_serve

PAGE_SIZE = 1000
SET_UP_THREADS = 4
COMMAND_TIMEOUT_SECONDS = 600


@contextlib.contextmanager
def service(stage: Stage, *options: object) -> Iterator[TransferServer]:
    """`onceward serve` on PostgreSQL, with further options."""
    with stage.postgres.database() as url, serving(url, stage.settings, *options) as server:
        yield server


@contextlib.contextmanager
def serving(url: str, settings: Settings, *options: object) -> Iterator[TransferServer]:
    """The same on any empty database."""
    api_key = _onceward("tenants", "add", "bench", "--db", url).strip()
    headers = {"Authorization": f"Bearer {api_key}"}
    with (
        onceward_serve("--db", url, *options) as process,
        httpx.Client(base_url=process.url, headers=headers, timeout=60, trust_env=False) as client,
    ):

        def open_account(number: int) -> None:
            client.post("/accounts", json={"id": str(number), "balance": OPENING_BALANCE}).raise_for_status()

        def books() -> tuple[list[Row], dict[str, int]]:
            _onceward("audit", "--db", url)
            rows = [(t["id"], t["from"], t["to"], t["amount"]) for t in _listed(client, "/transfers")]
            return rows, {account["id"]: account["balance"] for account in _listed(client, "/accounts")}

        with ThreadPoolExecutor(SET_UP_THREADS) as threads:
            list(threads.map(open_account, range(1, settings.accounts + 1)))
        yield TransferServer(process, settings, books, headers=headers)


def _listed(client: httpx.Client, path: str) -> Iterator[dict]:
    parameters = {"limit": PAGE_SIZE}
    while True:
        page = client.get(path, params=parameters).raise_for_status().json()
        yield from page["items"]
        if not page["next"]:
            return
        parameters["cursor"] = page["next"]


def _onceward(*arguments: str) -> str:
    command = [sys.executable, "-m", "onceward", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_SECONDS)
    if done.returncode:
        raise RuntimeError(f"`onceward {arguments[0]}` failed: {done.stdout}{done.stderr}")
    return done.stdout
