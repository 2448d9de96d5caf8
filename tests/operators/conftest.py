import pytest

from tests.databases.conftest import engine  # noqa: F401


@pytest.fixture
def once(engine):  # noqa: F811
    engine.query("CREATE TABLE effects (name varchar(100))")
    with engine.once() as once:
        once.migrate()
        yield once


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr("onceward.db.keys.SLICE_ROWS", 4)
    monkeypatch.setattr("onceward.db.keys._ERASE_ROWS", 4)
