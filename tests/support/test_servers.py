"""Each throwaway server is what its fixture says."""

import contextlib
import subprocess
import sys

import aio_pika
import psutil
import psycopg
import pytest

from tests.support import mysql as mysql_support
from tests.support import processes, programs


def test_mysql_commits_survive_a_crash(mysql, mysql_url):
    mysql_support.query(mysql_url, "CREATE TABLE t (n int)")
    mysql_support.query(mysql_url, "INSERT INTO t VALUES (1)")
    mysql.crash()
    mysql.start()
    assert mysql_support.query(mysql_url, "SELECT n FROM t") == [(1,)]


def test_pgbouncer_shares_server_connections_between_clients(postgres_url, pgbouncer):
    url = pgbouncer(postgres_url, default_pool_size=1)
    with psycopg.connect(url, autocommit=True) as first, psycopg.connect(url, autocommit=True) as second:
        backend = "SELECT pg_backend_pid()"
        assert first.execute(backend).fetchone() == second.execute(backend).fetchone()


async def test_rabbitmq_delivers_a_message(rabbitmq_url):
    async with await aio_pika.connect(rabbitmq_url) as connection:
        channel = await connection.channel()
        queue = await channel.declare_queue("orders", durable=True)
        await channel.default_exchange.publish(aio_pika.Message(b"one"), "orders")
        assert (await queue.get(no_ack=True)).body == b"one"


def test_rabbitmq_listens_on_loopback_alone(rabbitmq):
    sockets = []
    for process in rabbitmq.process.family():
        with contextlib.suppress(psutil.NoSuchProcess):  # it runs short commands
            sockets += process.net_connections("tcp")
    assert {found.laddr.ip for found in sockets if found.status == "LISTEN"} == {"127.0.0.1"}


def test_a_missing_program_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(programs.PROGRAMS, "absent", programs.Program(("absent-server",), apt="absent"))
    with pytest.raises(programs.MissingProgram, match="apt-get install absent"):
        programs.find("absent")


def test_another_process_is_not_given_a_port_whose_server_has_yet_to_start():
    port = processes.free_port()
    program = f"from tests.support import processes as p; p.PORTS = [{port}]; p.free_port()"
    other = subprocess.run([sys.executable, "-c", program], cwd=programs.ROOT, capture_output=True, text=True)
    assert "No loopback port is free" in other.stderr
