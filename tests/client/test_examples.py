import re
import subprocess
import sys
from pathlib import Path

from tests.client.scripted import lose

ROOT = Path(__file__).parents[2]


def test_the_example_charges_each_order_once():
    run = subprocess.run([sys.executable, ROOT / "examples/client.py"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    lines = run.stdout.splitlines()
    assert [line.split(":")[0] for line in lines] == ["Paid", "Unknown", "Resumed", "Charged"]
    assert lines[-1] == "Charged: [100, 250]"


def test_the_pages_code_runs(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.script(lose, 201, lose, 201, lose, 412, 201)
    page = (ROOT / "docs/client.md").read_text().replace("https://api.example.com", server.url)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    names["client"].close()
    assert [server.keys.count(key) for key in dict.fromkeys(server.keys)] == [2, 2, 3]
