import contextlib

import pytest

from tests.http import django_pairs
from tests.http.pairs import PAIRS
from tests.http.shop import open_shop
from tests.http.site import Intent, Site
from tests.support.postgres import fresh_database


@pytest.fixture(scope="module", params=PAIRS + django_pairs.PAIRS, ids=lambda pair: pair.name)
def site(request, tmp_path_factory):
    pair, folder = request.param, tmp_path_factory.mktemp("site")
    with contextlib.ExitStack() as stack:
        if pair.database == "postgres":
            url = stack.enter_context(fresh_database(request.getfixturevalue("postgres_server_url")))
        elif pair.database == "mysql":
            url = stack.enter_context(request.getfixturevalue("mysql").database())
        else:
            url = f"sqlite:///{folder / 'site.db'}"
        yield Site(pair, url, folder, stack)


@pytest.fixture
def intent(site):
    seen = len(site.first.output)
    yield Intent(site)
    print(site.first.output[seen:][-10_000:])


@pytest.fixture
def shop(sqlite_url):
    with open_shop(sqlite_url) as opened:
        yield opened


def pytest_collection_modifyitems(items):
    """A test marked `databases` does not exist for the other pairs, since CI allows no skip."""

    def applies(item):
        mark, params = item.get_closest_marker("databases"), getattr(item, "callspec", None)
        pair = params and params.params.get("site")
        return not (mark and pair) or pair.database in mark.args

    items[:] = filter(applies, items)
