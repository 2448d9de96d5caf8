import contextlib
import json
import threading

import pytest
from click.testing import CliRunner

from onceward.cli.check import check as command
from tests.check.api import Api

BODY = '{"to": "B", "amount": 5}'


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def start(*traits):
            api = Api(traits)
            stack.callback(api.db.close)
            stack.enter_context(api)
            threading.Thread(target=api.serve_forever, args=(0.01,)).start()
            stack.callback(api.shutdown)
            return api

        yield start


@pytest.fixture
def invoke():
    def run(*arguments, **settings):
        return CliRunner().invoke(command, arguments, catch_exceptions=False, **settings)

    return run


class Run(dict):
    """A JSON report."""

    def trial(self, name):
        return next(trial for trial in self["trials"] if trial["name"] == name)

    def named(self, verdict):
        return {trial["name"] for trial in self["trials"] if trial["verdict"] == verdict}


@pytest.fixture
def check(invoke):
    def run(url, *options, data=BODY, effects="/count", patience="1s"):
        result = invoke(
            *(f"{url}/transfers", "--data", data, "--json", "--settle", "1ms", "--patience", patience),
            *(("--effects", url + effects) if effects else ()),
            *options,
        )
        report = Run(json.loads(result.stdout))
        assert report["exit_code"] == result.exit_code
        return report

    return run
