"""The pin files cover what the project asks for, and work from any package index."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.programs import ROOT


def requirements_in(file):
    return [line for line in (ROOT / file).read_text().splitlines() if line.strip()[:1] not in ("", "#")]


@pytest.mark.parametrize(
    "file", ["requirements/dev.txt", "requirements/oldest.txt", "bench/requirements.txt"]
)
def test_every_dependency_is_pinned(file):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = list(settings["project"]["dependencies"])
    for extra in settings["project"]["optional-dependencies"].values():
        wanted += extra
    is_bench = file.startswith("bench")
    wanted += requirements_in("bench/requirements.in") if is_bench else settings["dependency-groups"]["test"]

    pins = [Requirement(line) for line in requirements_in(file)]
    assert all(str(pin.specifier).startswith("==") and not pin.url for pin in pins)
    pinned = {canonicalize_name(pin.name) for pin in pins}
    missing = {canonicalize_name(Requirement(line).name) for line in wanted} - pinned - {"onceward"}
    assert not missing, "run `python scripts/pin.py`"
