import pytest

from tests.library.conftest import database, database_url, empty_database, once, pytest_generate_tests
from tests.steps.payouts import Provider

__all__ = ["database", "database_url", "empty_database", "once", "pytest_generate_tests"]


@pytest.fixture
def provider():
    return Provider()
