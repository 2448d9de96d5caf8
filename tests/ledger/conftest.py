import contextlib

import pytest

from tests.ledger.served import Tenant, audit
from tests.support.postgres import fresh_database
from tests.support.processes import onceward_serve

DATABASES = ["sqlite", "postgres"]


@pytest.fixture(scope="session", params=DATABASES)
def shared(request, tmp_path_factory):
    """One server for the tests that need only a tenant of their own. Its books must be right at the end."""
    with contextlib.ExitStack() as stack:
        db = f"sqlite:///{tmp_path_factory.mktemp('ledger') / 'shared.db'}"
        if request.param == "postgres":
            db = stack.enter_context(fresh_database(request.getfixturevalue("postgres_server_url")))
        server = stack.enter_context(onceward_serve("--db", db))
        server.db = db
        yield server
        audit(db)
        assert "Traceback" not in server.output


@pytest.fixture
def tenant():
    """`tenant(db, url, A=500)` makes a tenant with those accounts, and gives its client."""
    with contextlib.ExitStack() as stack:
        yield lambda db, url, **balances: stack.enter_context(contextlib.closing(Tenant(db, url, **balances)))


@pytest.fixture
def alice(shared, tenant):
    return tenant(shared.db, shared.url, A=500, B=200)


@pytest.fixture
def bob(shared, tenant):
    return tenant(shared.db, shared.url, A=500, B=200)


@pytest.fixture(params=DATABASES)
def db(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=[*DATABASES, "serializable"])
def setup(request):
    """An empty database, and the options that serve it."""
    db = request.getfixturevalue("sqlite_url" if request.param == "sqlite" else "postgres_url")
    return db, ["--db", db, *(["--isolation", "serializable"] if request.param == "serializable" else [])]


@pytest.fixture
def serve(spawn):
    return lambda *options, **process_options: spawn(onceward_serve(*options, **process_options))
