import httpx
import pytest

from tests.http.site import assert_fresh, assert_problem, assert_replays
from tests.support.processes import gunicorn, uvicorn

EXAMPLES = {
    "asgi": (uvicorn, "app", "sqlite+aiosqlite"),
    "fastapi": (uvicorn, "app", "sqlite"),
    "flask": (gunicorn, "create_app()", "sqlite"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_orders_once_and_changes_only_what_was_seen(name, spawn, tmp_path):
    serve, app, scheme = EXAMPLES[name]
    env = {"DATABASE_URL": f"{scheme}:///{tmp_path / 'orders.db'}"}
    server = spawn(serve(f"examples.{name}_orders:{app}", env=env))
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:

        def send(method, path, key, item, user="ann", **headers):
            headers |= {"Authorization": f"Bearer {user}", "Idempotency-Key": key}
            return client.request(method, path, headers=headers, json={"item": item})

        first = send("POST", "/orders", "1", "tea")
        assert_fresh(first)
        assert_replays(send("POST", "/orders", "1", "tea"), first)
        assert_fresh(send("POST", "/orders", "1", "tea", user="eve"), 401)
        assert send("POST", "/orders", "1", "tea", user="bob").json() == {"id": 2, "item": "tea"}

        seen = {"If-Match": client.get("/orders/1", headers={"Authorization": "Bearer ann"}).headers["ETag"]}
        assert_problem(send("PATCH", "/orders/1", "2", "coffee"), 428, "precondition-required")
        changed = send("PATCH", "/orders/1", "2", "coffee", **seen)
        assert changed.json() == {"id": 1, "item": "coffee"}
        assert_replays(send("PATCH", "/orders/1", "2", "coffee", **seen), changed)
        assert_problem(send("PATCH", "/orders/1", "3", "milk", **seen), 412, "precondition-failed")
