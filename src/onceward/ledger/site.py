"""Serves the page at `/` from the package's static files."""

from functools import cache
from importlib.resources import files

from onceward import Answer
from onceward.ledger.answers import bytes_answer
from onceward.ledger.problems import NotFound
from onceward.ledger.request import Request
from onceward.ledger.service import Service

_CONTENT_TYPES = {
    "html": "text/html; charset=utf-8",
    "css": "text/css; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = (
    ("content-security-policy", _POLICY),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-cache"),  # so that an upgrade never mixes old files with new
)


async def get_page(service: Service, request: Request) -> Answer:
    return _files()["index.html"]


async def get_file(service: Service, request: Request) -> Answer:
    if answer := _files().get(request.tail):
        return answer
    raise NotFound("The page has no such file.")


@cache
def _files() -> dict[str, Answer]:
    answers = {}
    for file in (files("onceward.ledger") / "static").iterdir():
        if content_type := _CONTENT_TYPES.get(file.name.rpartition(".")[2]):
            answers[file.name] = bytes_answer(200, content_type, file.read_bytes(), *_HEADERS)
    return answers
