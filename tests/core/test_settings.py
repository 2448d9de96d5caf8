from datetime import timedelta

import pytest

from onceward import AsyncOnceward, Onceward, SetupError
from onceward.core.settings import Settings


def test_a_duration_is_seconds_or_a_timedelta():
    assert Settings.of(retention=90, wait=0) == Settings.of(
        retention=timedelta(minutes=1.5), wait=timedelta()
    )
    assert Settings.of().retention_ms == 24 * 3600 * 1000


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("retention", value) for value in (0, -1, "24h", True, None, float("nan"), float("inf"))],
        *[("pool_size", value) for value in (0, 1.5, True)],
        ("wait", -1),
        ("isolation", "snapshot"),
        ("claim", "advisory"),
        ("secret", ""),
        ("secret", []),
        ("retension", 60),
    ],
)
@pytest.mark.parametrize("kind", [Onceward, AsyncOnceward])
def test_a_bad_option_is_named(kind, name, value, tmp_path):
    with pytest.raises(SetupError, match=name):
        kind(f"sqlite:///{tmp_path}/unused.db", **{name: value})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("db", [None, 5, "", "sqlite://", "sqlite:///:memory:", "redis://me:hunter2@cache"])
def test_an_unfit_database_is_refused_without_its_password(db):
    with pytest.raises(SetupError, match="URL") as refusal:
        Onceward(db)
    assert "hunter2" not in str(refusal.value)
