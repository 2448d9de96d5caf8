import json
import subprocess
import sys

import pytest

from tests.support.programs import ROOT


@pytest.mark.parametrize("database", ["sqlite", "postgres", "mysql"])
@pytest.mark.parametrize("framework", ["starlette", "fastapi", "flask", "django"])
def test_a_routes_event_shares_the_fate_of_its_writes(request, framework, database):
    url = request.getfixturevalue(f"{database}_url")
    command = [sys.executable, "-m", "tests.queues.frameworks", framework, url]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == [[500, 200, 200], 1, [["placed", "keep"]]], run.stderr
