import pytest

from tests.sqlalchemy.engines import ENGINES, App


def pytest_generate_tests(metafunc):
    """Each test runs on every engine, or on those of the databases that its `databases` mark names."""
    if "package" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("databases")
        metafunc.parametrize(
            "package",
            [name for name, (database, _, _) in ENGINES.items() if not mark or database in mark.args],
        )


@pytest.fixture
def url(request, package):
    return request.getfixturevalue(f"{ENGINES[package][0]}_url")


@pytest.fixture
async def app(package, url):
    async with App(package, url) as app:
        await app.create_tables()
        yield app
