import pytest

from tests.library import conftest as library
from tests.library.conftest import database, database_url, empty_database, once
from tests.steps.payouts import Provider

__all__ = ["database", "database_url", "empty_database", "once"]


def pytest_generate_tests(metafunc):
    """Each test runs on every driver, unless it names its own."""
    if not any("driver" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")):
        library.pytest_generate_tests(metafunc)


@pytest.fixture
def provider():
    return Provider()
