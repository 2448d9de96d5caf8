"""The OpenAPI document and the manual describe what the service does."""

import ast
import re
import subprocess
import sys
from importlib import import_module

import pytest

from tests.support.programs import ROOT

PUBLIC_MODULES = ("onceward", "onceward.web", "onceward.hops.webhook")


@pytest.fixture
def document(alice):
    return alice.get("/openapi.json").json()


def resolved(document, schema):
    return document["components"]["schemas"][schema["$ref"].removeprefix("#/components/schemas/")]


def test_every_reference_resolves(alice, document):
    for reference in re.findall(r'"\$ref":"(.*?)"', alice.get("/openapi.json").text):
        assert resolved(document, {"$ref": reference})["type"] == "object"
    public = {
        path for path, methods in document["paths"].items() if not next(iter(methods.values()))["security"]
    }
    assert public - {"/metrics"} == {"/idempotency-policy", "/openapi.json", "/health"}


@pytest.mark.parametrize(
    ("path", "valid"),
    [("/transfers", {"from": "A", "to": "B", "amount": 1}), ("/accounts", {"id": "C", "balance": 1})],
)
def test_the_documented_limits_are_the_enforced_ones(alice, document, path, valid):
    operation = document["paths"][path]["post"]
    schema = resolved(document, operation["requestBody"]["content"]["application/json"]["schema"])
    cases = [(valid, True), ({**valid, "other": 1}, schema["additionalProperties"])]
    for name, described in schema["properties"].items():
        cases.append(({each: valid[each] for each in valid if each != name}, name not in schema["required"]))
        limits = described.get("anyOf", [described])[0]
        for limit, step in {"minimum": -1, "maximum": 1, "minLength": -1, "maxLength": 1}.items():
            if limit in limits:
                unit = "x" if "Length" in limit else 1
                cases.append(({**valid, name: unit * limits[limit]}, True))
                cases.append(({**valid, name: unit * (limits[limit] + step)}, False))
    assert len(cases) > 12
    for number, (body, accepted) in enumerate(cases):
        answer = alice.post(path, json=body, headers={"Idempotency-Key": str(number)})
        assert (answer.status_code != 400) == accepted, (body, answer.text)
        documented = operation["responses"][str(answer.status_code)]
        gives = resolved(document, documented["content"][answer.headers["content-type"]]["schema"])
        assert set(gives["required"]) <= answer.json().keys() <= gives["properties"].keys()
        assert answer.is_success or answer.json()["type"] in documented["description"]


def test_the_manual_lists_every_route_and_problem(document):
    manual = (ROOT / "docs/service.md").read_text()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            assert f"`{method.upper()} {path}`" in manual
            for code in re.findall(r"urn:onceward:([a-z-]+)", str(operation["responses"])):
                assert f"`{code}`" in manual


def test_the_manuals_session_runs(tmp_path, serve):
    server = serve(cwd=tmp_path)
    (session,) = re.findall(r"```sh\n(API_KEY=.*?)```", (ROOT / "docs/service.md").read_text(), re.DOTALL)
    script = (
        f'onceward() {{ "{sys.executable}" -m onceward "$@"; }}\n'
        'curl() { command curl --noproxy "*" --silent --fail "$@"; }\n'
    ) + session.replace(":8000", f":{server.port}")
    output = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, text=True)
    assert '"balance":400' in output
    assert "Audit passed: tenants 2, transfers 1," in output


def test_the_service_uses_only_the_librarys_public_names():
    used = set()
    for file in (ROOT / "src/onceward/ledger").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and re.match(r"onceward(?!\.ledger)", node.module):
                used |= {(node.module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                assert node.attr.startswith("__") or ast.unparse(node.value) in ("self", "super()"), file
    assert used
    for module, name in used:
        assert module in PUBLIC_MODULES
        assert name in import_module(module).__all__
