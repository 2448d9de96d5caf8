import contextlib
from urllib.parse import urlsplit

import pytest

from tests.support.cluster import Cluster
from tests.support.postgres import query


@pytest.fixture(scope="module")
def running_cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    running_cluster.heal()
    return running_cluster


@pytest.fixture
def cluster_url(cluster, request):
    """A new database. The primary comes first, which is the worst place for it once it has failed."""
    primary, name = cluster.primary(), f"test_{abs(hash(request.node.name))}"
    query(primary.url, f"CREATE DATABASE {name}")
    return cluster.url(name, first=primary)


@pytest.fixture
def on_primary(cluster, cluster_url):
    """Runs a statement in the test's database, on whichever node is the primary now."""
    path = urlsplit(cluster_url).path
    return lambda statement: query(urlsplit(cluster.primary().url)._replace(path=path).geturl(), statement)


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack
