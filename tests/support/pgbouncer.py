"""A throwaway PgBouncer in transaction mode."""

from urllib.parse import unquote, urlsplit

from tests.support.postgres import answers_queries
from tests.support.processes import HOST
from tests.support.programs import find
from tests.support.server import Server


class PgBouncer(Server):
    """Pools the database at `url`. Keywords are PgBouncer's own settings, such as `default_pool_size`."""

    def __init__(self, url: str, **settings: object) -> None:
        executable = find("pgbouncer")
        super().__init__()
        parts = urlsplit(url)
        self.url = f"postgresql://{parts.username}@{HOST}:{self.port}{parts.path}"
        target = f"host={parts.hostname} port={parts.port or 5432} user={parts.username}"
        if parts.password:
            target += " password='{}'".format(unquote(parts.password).replace("'", "''"))
        settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "max_client_conn": 500,
            # Successive transactions land on different server connections, which exposes session state.
            "server_round_robin": 1,
            **settings,
        }
        lines = ["[databases]", f"{parts.path[1:]} = {target}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        self.process = self.make_process(
            [executable, self.write_file("pgbouncer.ini", "\n".join(lines) + "\n")]
        )

    def answers(self) -> bool:
        return answers_queries(self.url)

    def stop(self) -> None:
        self.crash()  # it holds no data, and its signals for a quick stop differ between versions
