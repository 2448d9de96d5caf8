import contextlib

from tests.http.django_pairs import PAIRS
from tests.http.site import Intent, Site, assert_fresh, assert_replays


def test_many_threads_share_a_transaction_pooler(postgres_url, pgbouncer, tmp_path):
    pair = next(pair for pair in PAIRS if pair.name == "django-plain-postgres")
    with contextlib.ExitStack() as stack:
        intent = Intent(Site(pair, pgbouncer(postgres_url, default_pool_size=2), tmp_path, stack))
        keys = [[f"key-{number}"] for number in range(60)]
        answers = [answer.result() for answer in [intent.start(keys=key) for key in keys]]
        for answer in answers:
            assert_fresh(answer)
        assert_replays(intent.send(keys=keys[0]), answers[0])
        assert intent.effects == 60
