import pytest

from tests.library.drivers import DRIVERS, Database


def pytest_generate_tests(metafunc):
    """Each test runs on every driver, or on those of the databases that its `databases` mark names."""
    if "driver" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("databases")
        fixtures = mark and {f"{name}_url" for name in mark.args}
        metafunc.parametrize(
            "driver", [name for name, (url, _) in DRIVERS.items() if not mark or url in fixtures]
        )


@pytest.fixture
def database_url(request, driver):
    return request.getfixturevalue(DRIVERS[driver][0])


@pytest.fixture
async def empty_database(driver, database_url):
    database = Database(driver, database_url)
    async with database.stack:
        yield database


@pytest.fixture
async def database(empty_database):
    process = await empty_database.process(pool_size=1)
    await process.migrate()
    await process.sql("CREATE TABLE effects (name varchar(100) NOT NULL)")
    await process.sql("CREATE TABLE counters (id integer PRIMARY KEY, amount integer NOT NULL)")
    await process.sql("INSERT INTO counters VALUES (1, 0), (2, 0)")
    return empty_database


@pytest.fixture
async def once(database):
    return await database.process()
