import asyncio

import pytest

from onceward.db.drivers.hosts import Hosts
from tests.cluster.workers import open_worker
from tests.support.processes import HOST, free_port


@pytest.mark.parametrize(
    ("url", "urls", "timeout_seconds"),
    [
        ("postgresql://a/d", ["postgresql://a/d"], 4),
        (
            "postgresql://u:p,w@a:1,[::1]:2/d?x=1,2",
            [f"postgresql://u:p,w@{h}/d?x=1,2" for h in ("a:1", "[::1]:2")],
            2,
        ),
        ("postgresql:///d?host=/run/postgresql", ["postgresql:///d?host=/run/postgresql"], 4),
        ("postgresql://a,b?connect_timeout=7", ["postgresql://a", "postgresql://b"], 7),
        ("postgresql://a/d?x=1&connect_timeout=7&y=2", ["postgresql://a/d?x=1&y=2"], 7),
    ],
)
def test_a_url_is_split_by_host(url, urls, timeout_seconds):
    hosts = Hosts(url)
    assert (hosts.hosts, hosts.timeout_s) == (urls, timeout_seconds)


@pytest.mark.parametrize("name", ["asyncpg-url", "psycopg-url"])
async def test_a_dead_host_is_passed_over(postgres_url, stack, name):
    url = postgres_url.replace("@", f"@{HOST}:{free_port()},") + "?connect_timeout=30"
    await (await open_worker(name, url, stack)).migrate()


async def test_a_host_that_outlasts_the_caller_is_tried_last():
    hosts = Hosts("postgresql://silent,other/d")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(hosts.connect(lambda url: asyncio.sleep(60), OSError), 0.05)
    assert hosts.hosts == ["postgresql://other/d", "postgresql://silent/d"]
