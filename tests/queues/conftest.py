from tests.library.conftest import (  # noqa: F401
    database,
    database_url,
    empty_database,
    once,
    pytest_generate_tests,
)
