from tests.library.conftest import database, database_url, empty_database, once  # noqa: F401
from tests.library.drivers import DRIVERS

# The others reach the same kind of connection in another way, which tests/library covers.
CHOSEN = (
    "sqlite3",
    "aiosqlite",
    "asyncpg",
    "psycopg",
    "psycopg-index",
    "sqlalchemy-asyncpg",
    "sqlalchemy-psycopg2",
    "sqlalchemy-pymysql",
    "sqlalchemy-aiomysql",
)


def pytest_generate_tests(metafunc):
    if "driver" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("databases")
        wanted = [name for name in CHOSEN if not mark or DRIVERS[name][0].removesuffix("_url") in mark.args]
        metafunc.parametrize("driver", wanted)
