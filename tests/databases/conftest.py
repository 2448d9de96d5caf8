import pytest

from tests.databases.engines import ENGINES, Engine
from tests.support.postgres import fresh_database


@pytest.fixture(params=ENGINES)
def engine(request):
    fixture, claim = ENGINES[request.param]
    return Engine(request.getfixturevalue(fixture), claim)


@pytest.fixture
def twin(request, engine, tmp_path):
    """Another empty database of the same kind."""
    if engine.kind == "sqlite":
        yield Engine(f"sqlite:///{tmp_path / 'twin.db'}")
        return
    if engine.kind == "mysql":
        database = request.getfixturevalue("mysql").database()
    else:
        database = fresh_database(request.getfixturevalue("postgres_server_url"))
    with database as url:
        yield Engine(url, engine.claim)
