"""A throwaway RabbitMQ node that listens on loopback alone and has its own Erlang port mapper."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator

import httpx

from tests.support.processes import HOST, Process, accepts_connections, free_port
from tests.support.programs import MissingProgram, find
from tests.support.server import Server


class RabbitMQ(Server):
    def __init__(self) -> None:
        executable = find("rabbitmq")
        search_path = os.pathsep.join([str(executable.parent), os.environ.get("PATH", os.defpath)])
        epmd = shutil.which("epmd", path=search_path)
        if not epmd:
            raise MissingProgram("RabbitMQ needs Erlang's epmd: add Erlang's bin folder to PATH")
        super().__init__()
        self.url = f"amqp://guest:guest@{HOST}:{self.port}/"
        self._management_port = free_port()
        epmd_port = free_port()
        # Left to itself, Erlang starts a port mapper as a daemon that outlives the node.
        self._epmd = Process(
            [epmd, "-address", HOST, "-port", epmd_port],
            port=epmd_port,
            ready=lambda: accepts_connections(epmd_port),
        )
        settings = (
            f"listeners.tcp.1 = {HOST}:{self.port}\n"
            f"management.tcp.ip = {HOST}\n"
            f"management.tcp.port = {self._management_port}\n"
        )
        env = {
            "PATH": search_path,
            "HOME": self.folder,
            "ERL_EPMD_PORT": epmd_port,
            "RABBITMQ_NODENAME": f"onceward{self.port}@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_CONF_ENV_FILE": self.write_file("rabbitmq-env.conf", ""),
            "RABBITMQ_CONFIG_FILE": self.write_file("rabbitmq.conf", settings),
            "RABBITMQ_ADVANCED_CONFIG_FILE": self.write_file("advanced.config", "[].\n"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.write_file("plugins", "[rabbitmq_management].\n"),
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder / "log",
            "RABBITMQ_LOGS": "-",
            # Schedulers that spin while idle would take the cores from the tests.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "+sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false "
                "-kernel inet_dist_use_interface {127,0,0,1}"
            ),
        }
        self.process = self.make_process([executable], {name: str(value) for name, value in env.items()})

    def api(self, method: str, path: str, json: object = None) -> httpx.Response:
        """Call the management API, as in `api("GET", "queues")`."""
        url = f"http://{HOST}:{self._management_port}/api/{path}"
        answer = httpx.request(
            method, url, json=json, auth=("guest", "guest"), timeout=60, trust_env=False, verify=False
        )
        return answer.raise_for_status()

    @contextlib.contextmanager
    def virtual_host(self) -> Iterator[str]:
        """The URL of a new, empty virtual host, which is deleted afterwards."""
        name = f"test_{uuid.uuid4().hex[:16]}"
        self.api("PUT", f"vhosts/{name}", {})
        try:
            self.api("PUT", f"permissions/{name}/guest", {"configure": ".*", "write": ".*", "read": ".*"})
            yield self.url + name
        finally:
            self.api("DELETE", f"vhosts/{name}")

    def initialise(self) -> None:
        self._epmd.start()

    def answers(self) -> bool:
        return accepts_connections(self.port) and accepts_connections(self._management_port)

    def close(self) -> None:
        with contextlib.closing(self._epmd):
            super().close()
