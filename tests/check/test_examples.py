"""Every example that serves HTTP passes every trial, kills included."""

import json
import shlex
import sqlite3
import threading
from base64 import b64encode
from contextlib import closing
from wsgiref.simple_server import make_server

import pytest

from tests.check.slow import slow_down
from tests.support.processes import gunicorn, uvicorn
from tests.support.programs import ROOT

ORDERS = {
    "path": "/orders",
    "table": "orders",
    "bodies": ['{"item": "tea", "note": ""}', '{"item": "coffee", "note": ""}'],
    "callers": ["Bearer ann", "Bearer bob"],
}
PAYMENTS = {
    "path": "/payments/",
    "table": "example_payment",
    "bodies": ['{"amount": 1, "note": ""}', '{"amount": 2, "note": ""}'],
    "callers": [f"Basic {b64encode(pair).decode()}" for pair in (b"ann:ann", b"bob:bob")],
}
THREADS = ("--threads", 8)
EXAMPLES = {
    "asgi_orders": (uvicorn, ["examples.asgi_orders:app"], "sqlite+aiosqlite", ORDERS),
    "fastapi_orders": (uvicorn, ["examples.fastapi_orders:app"], "sqlite", ORDERS),
    "flask_orders": (gunicorn, ["examples.flask_orders:create_app()", *THREADS], "sqlite", ORDERS),
    "django_payments": (gunicorn, ["tests.check.django_example:app", *THREADS], "sqlite", PAYMENTS),
}


@pytest.fixture
def count_rows():
    """Most examples list nothing, so their effects are counted in the database itself."""
    with make_server("127.0.0.1", 0, None) as server:

        def start(file, table):
            def app(environ, start_response):
                with closing(sqlite3.connect(file, timeout=30)) as connection:
                    (count,) = connection.execute(f"SELECT count(*) FROM {table}").fetchone()
                start_response("200 OK", [("Content-Type", "application/json")])
                return [b"%d" % count]

            server.set_app(app)
            return f"http://127.0.0.1:{server.server_port}"

        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield start
        server.shutdown()


def test_no_example_with_an_adapter_is_left_out():
    with_adapter = {file.stem for file in ROOT.glob("examples/*.py") if "onceward.web" in file.read_text()}
    assert with_adapter == set(EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_passes(name, invoke, count_rows, tmp_path, monkeypatch):
    serve, arguments, scheme, api = EXAMPLES[name]
    server, file = serve(*arguments), tmp_path / "example.db"
    monkeypatch.setenv("DATABASE_URL", f"{scheme}:///{file}")
    with server:  # makes the tables
        pass
    slow_down(file, api["table"])
    monkeypatch.chdir(ROOT)
    result = invoke(
        *(server.url + api["path"], "--json", "--settle", "1ms", "--kills", "4"),
        *("--data", api["bodies"][0], "--other-data", api["bodies"][1]),
        *("--header", f"Authorization: {api['callers'][0]}"),
        *("--other-header", f"Authorization: {api['callers'][1]}"),
        *("--effects", count_rows(file, api["table"]), "--command", shlex.join(server.command)),
    )
    verdicts = {trial["verdict"] for trial in json.loads(result.stdout)["trials"]}
    assert (result.exit_code, verdicts) == (0, {"passed"}), result.stdout
