"""Fixtures for real servers. Each starts when a test first asks for it, once per pytest worker."""

import contextlib
import os
from pathlib import Path

import pytest
from hypothesis.internal.conjecture import providers

from tests.support.mysql import MySQL
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres, fresh_database
from tests.support.processes import Process
from tests.support.programs import MYSQL_FLAVOUR, MissingProgram, find
from tests.support.proxy import Proxy
from tests.support.rabbitmq import RabbitMQ
from tests.support.sample import is_sampled, pattern_for

TESTS = Path(__file__).parent


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    if call.excinfo and call.excinfo.errisinstance(MissingProgram):
        reason = str(call.excinfo.value)
        call.excinfo = pytest.CallInfo.from_call(lambda: pytest.skip(reason), call.when).excinfo
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and item.config.getoption("fail_on_skip"):
        _fail_skipped(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.skipped and collector.config.getoption("fail_on_skip"):
        _fail_skipped(report)
    return report


def _fail_skipped(report):
    report.outcome = "failed"
    report.longrepr = f"--fail-on-skip: {report.longrepr[2]}"


def pytest_configure():
    # Hypothesis also draws the literals of whichever of our modules are loaded, so a seeded test's inputs
    # would depend on the tests that ran before it in the same worker.
    assert providers._get_local_constants
    providers._get_local_constants = providers.Constants


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as a failure")
    parser.addoption("--sample", action="store_true", help="run only what tests/support/sample.py lists")


def pytest_ignore_collect(collection_path, config):
    if not (config.getoption("sample") and collection_path.match("test_*.py")):
        return None
    return True if pattern_for(collection_path.relative_to(TESTS).as_posix()) is None else None


def pytest_collection_modifyitems(items, config):
    if config.getoption("sample"):
        items[:] = [item for item in items if is_sampled(item.path.relative_to(TESTS).as_posix(), item.name)]


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'test.db'}"


@pytest.fixture(scope="session")
def postgres():
    """The suite's own server. A test that stops or crashes it starts it again."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server_url(request):
    """Where test databases are made: ONCEWARD_TEST_POSTGRES_URL, or else the suite's own server."""
    return os.environ.get("ONCEWARD_TEST_POSTGRES_URL") or request.getfixturevalue("postgres").url


@pytest.fixture
def postgres_url(postgres_server_url):
    with fresh_database(postgres_server_url) as url:
        yield url


@pytest.fixture
def pgbouncer():
    """`pgbouncer(postgres_url)` gives the URL of the same database through a transaction-mode pooler."""
    find("pgbouncer")
    with contextlib.ExitStack() as stack:
        yield lambda url, **settings: stack.enter_context(PgBouncer(url, **settings)).url


@pytest.fixture(scope="session")
def mysql():
    """MariaDB, or MySQL itself under ONCEWARD_TEST_MYSQL=mysql."""
    with MySQL(MYSQL_FLAVOUR) as server:
        yield server


@pytest.fixture
def mysql_url(mysql):
    with mysql.database() as url:
        yield url


@pytest.fixture(scope="session")
def rabbitmq():
    with RabbitMQ() as server:
        yield server


@pytest.fixture
def rabbitmq_url(rabbitmq):
    with rabbitmq.virtual_host() as url:
        yield url


@pytest.fixture(scope="session")
def chromium():
    """The browser's path, for Playwright's `executable_path`."""
    return str(find("chromium"))


@pytest.fixture
def spawn():
    """`spawn(uvicorn("module:app"))` starts a Process for this test, and shows its output on failure."""
    with contextlib.ExitStack() as stack:

        def start(process: Process) -> Process:
            stack.callback(lambda: print(f"--- {' '.join(process.command)}\n{process.output[-20_000:]}"))
            return stack.enter_context(process)

        yield start


@pytest.fixture
def proxy():
    """`proxy(url)` puts a Proxy in front of a server for this test."""
    with contextlib.ExitStack() as stack:
        yield lambda url: stack.enter_context(Proxy(url))
