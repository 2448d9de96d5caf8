"""Django's settings belong to a process, so `project/` runs in one of its own, under Django's test runner."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("database", ["sqlite", "postgres", "mysql"])
def test_the_projects_own_tests_pass(request, database):
    url = request.getfixturevalue(f"{database}_url")
    command = [
        "-m",
        "django",
        "test",
        "tests.django.project",
        "--pattern=cases_*.py",
        "--no-input",
        "-t",
        ".",
    ]
    settings = {"DJANGO_SETTINGS_MODULE": "tests.django.project.settings", "DATABASE_URL": url}
    run = subprocess.run(
        [sys.executable, "-W", "error::DeprecationWarning:onceward", *command],
        cwd=ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.search(r"Ran (\d+) tests", run.stderr)[1]) > 100
