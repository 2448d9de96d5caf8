"""PostgreSQL under Patroni and etcd on loopback, with strict synchronous replication."""

import base64
import contextlib
import json
import signal
from collections.abc import Iterator
from typing import Any, Self

import httpx
import psutil
import psycopg

from tests.support.postgres import query
from tests.support.processes import (
    HOST,
    START_TIMEOUT_SECONDS,
    _tell_reaper,
    answers_http,
    free_port,
    signal_each,
    wait_until,
)
from tests.support.programs import find
from tests.support.server import Server

SCOPE = "onceward"
# Far shorter than Patroni's defaults, so that a failover takes seconds.
TIMINGS_SECONDS = {"ttl": 12, "loop_wait": 1, "retry_timeout": 5}


class Etcd(Server):
    def __init__(self) -> None:
        executable = find("etcd")
        super().__init__()
        self.url = f"http://{HOST}:{self.port}"
        peers = f"http://{HOST}:{free_port()}"
        self.process = self.make_process(
            [
                *(executable, "--data-dir", self.folder / "data", "--initial-cluster", f"default={peers}"),
                *("--listen-client-urls", self.url, "--advertise-client-urls", self.url),
                *("--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers),
            ]
        )
        self._client = httpx.Client(base_url=f"{self.url}/v3/kv", timeout=30, trust_env=False, verify=False)

    def answers(self) -> bool:
        return answers_http(f"{self.url}/health")

    def read(self, name: str) -> str | None:
        found = self._call("range", name).get("kvs")
        return base64.b64decode(found[0]["value"]).decode() if found else None

    def delete(self, name: str) -> None:
        self._call("deleterange", name)

    def close(self) -> None:
        self._client.close()
        super().close()

    def _call(self, method: str, name: str) -> Any:
        key = base64.b64encode(f"/service/{SCOPE}/{name}".encode()).decode()
        return self._client.post(method, json={"key": key}).raise_for_status().json()


class Node(Server):
    """One machine: Patroni, and the PostgreSQL that it runs."""

    def __init__(self, name: str, etcd: Etcd, fsync: bool) -> None:
        executable, binaries = find("patroni"), find("postgres").resolve().parent
        super().__init__()
        self.name = name
        self.url = f"postgresql://postgres@{HOST}:{self.port}/postgres"
        self.api = f"{HOST}:{free_port()}"
        self._frozen: list[psutil.Process] = []
        settings = {
            "scope": SCOPE,
            "name": name,
            "restapi": {"listen": self.api, "connect_address": self.api},
            "etcd3": {"hosts": [f"{HOST}:{etcd.port}"]},
            "watchdog": {"mode": "off"},
            "bootstrap": {
                "initdb": [{"encoding": "UTF8"}, {"locale": "C"}, {"auth": "trust"}, "no-sync"],
                "dcs": {
                    **TIMINGS_SECONDS,
                    "synchronous_mode": True,
                    # The synchronous standby has every commit, however much else it has yet to receive.
                    "maximum_lag_on_failover": 1 << 40,
                    # Without this, a primary that loses its standbys carries on alone.
                    "synchronous_mode_strict": True,
                    "postgresql": {
                        "use_pg_rewind": True,
                        "remove_data_directory_on_rewind_failure": True,
                        "remove_data_directory_on_diverged_timelines": True,
                        "parameters": {"max_connections": 300, "wal_keep_size": "512MB"},
                    },
                },
            },
            "postgresql": {
                "listen": f"{HOST}:{self.port}",
                "connect_address": f"{HOST}:{self.port}",
                "bin_dir": str(binaries),
                "data_dir": str(self.folder / "data"),
                "pgpass": str(self.folder / "pgpass"),
                "authentication": {role: {"username": "postgres"} for role in ("superuser", "replication")},
                "basebackup": [{"checkpoint": "fast"}, "no-sync"],
                "parameters": {
                    "unix_socket_directories": "",
                    "fsync": "on" if fsync else "off",
                    "synchronous_commit": "on",
                    "wal_retrieve_retry_interval": "200ms",
                },
            },
        }
        configuration = self.write_file("patroni.yml", json.dumps(settings))
        self.process = self.make_process([executable, configuration], {"HOME": str(self.folder)})

    def answers(self) -> bool:
        return answers_http(f"http://{self.api}/liveness")

    def is_primary(self) -> bool:
        return self.ask("SELECT NOT pg_is_in_recovery()") == [(True,)]

    def ask(self, statement: str) -> list[tuple] | None:
        """The statement's rows, or None while this server cannot answer."""
        if self._frozen:
            return None
        try:
            return query(self.url, statement)
        except psycopg.OperationalError:
            return None

    def postgres(self) -> list[psutil.Process]:
        """The postmaster and its children. Patroni detaches them, so they are known by the data folder."""
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            postmaster = psutil.Process(int((self.folder / "data/postmaster.pid").read_text().split("\n")[0]))
            if postmaster.cwd() == str((self.folder / "data").resolve()):
                return [postmaster, *postmaster.children()]
        return []

    def freeze(self) -> None:
        """SIGSTOP for the machine. Its sockets stay open, and new connections get no answer."""
        self.process.freeze()
        for _ in range(2):  # the postmaster may have forked after it was listed
            self._frozen = self.postgres()
            signal_each(self._frozen, signal.SIGSTOP)

    def thaw(self) -> None:
        frozen, self._frozen = self._frozen, []
        signal_each(frozen, signal.SIGCONT)
        self.process.thaw()

    def crash_postgres(self) -> None:
        """No checkpoint and no goodbye. Patroni, if it runs, starts it again."""
        processes, self._frozen = self.postgres(), []
        signal_each(processes[:1], signal.SIGQUIT)  # unlike SIGKILL, it gives back the shared memory
        signal_each(processes, signal.SIGCONT)
        wait_until(lambda: not any(map(_is_alive, processes)), what="PostgreSQL to die")

    def crash(self) -> None:
        self.process.kill()
        self.crash_postgres()


class Cluster:
    """As a context manager it is started, and then removed with its data.

    Three nodes, so that commits go on after a failover while the old primary is still away.
    """

    def __init__(self, *, nodes: int = 3, fsync: bool = False) -> None:
        with contextlib.ExitStack() as stack:
            self.etcd = Etcd()
            stack.callback(self.etcd.close)
            self.nodes: list[Node] = []
            for number in range(1, nodes + 1):
                self.nodes.append(Node(f"node{number}", self.etcd, fsync))
                stack.callback(self.nodes[-1].close)
            self.close = stack.pop_all().close

    def __enter__(self) -> Self:
        try:
            self.etcd.start()
            self.nodes[0].start()
            self.primary()
            self.heal()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def url(self, database: str = "postgres", *, first: Node | None = None) -> str:
        """Names every node."""
        nodes = sorted(self.nodes, key=lambda node: node is not first)
        return f"postgresql://postgres@{','.join(f'{HOST}:{node.port}' for node in nodes)}/{database}"

    def primary(self) -> Node:
        """Waits until a node holds the leader's key and has been promoted."""

        def promoted() -> Node | None:
            leader = self.etcd.read("leader")
            return next((node for node in self.nodes if node.name == leader and node.is_primary()), None)

        return self._wait(promoted, "a primary")

    def standbys(self) -> list[Node]:
        primary = self.primary()
        return [node for node in self.nodes if node is not primary]

    def fail_over(self, old: Node) -> Node:
        """With `old` dead or frozen, spare the wait for its lease to run out. Gives the new primary."""
        if self.etcd.read("leader") == old.name:
            self.etcd.delete("leader")
        return self.primary()

    def is_settled(self) -> bool:
        """Every standby is streaming, and Patroni knows which of them it may promote."""
        primary = self.primary()
        streaming = "SELECT application_name, sync_state FROM pg_stat_replication WHERE state = 'streaming'"
        states = dict(primary.ask(streaming) or ())
        agreed = json.loads(self.etcd.read("sync") or "{}")
        return (
            len(states) == len(self.nodes) - 1
            and agreed.get("leader") == primary.name
            and states.get(agreed.get("sync_standby")) == "sync"
        )

    def heal(self) -> None:
        """Bring every node back, and wait until the cluster could fail over again."""
        for node in self.nodes:
            node.thaw()
            if not node.process.running:
                node.process.start(wait=False)
        self._wait(self.is_settled, "the standbys to catch up")
        for node in self.nodes:
            for postmaster in node.postgres()[:1]:
                _tell_reaper(f"+{postmaster.pid}")

    @contextlib.contextmanager
    def standbys_cut_off(self) -> Iterator[Node]:
        """Gives the primary, whose commits now reach nobody else."""
        primary, standbys = self.primary(), self.standbys()
        for node in standbys:
            node.freeze()
        try:
            yield primary
        finally:
            for node in standbys:
                node.thaw()

    def _wait(self, condition: Any, what: str) -> Any:
        try:
            return wait_until(condition, timeout_seconds=START_TIMEOUT_SECONDS, what=what)
        except TimeoutError as error:
            for node in self.nodes:
                error.add_note(f"--- {node.name}\n{node.process.output[-3000:]}")
            raise


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
