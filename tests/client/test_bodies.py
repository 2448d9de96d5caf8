"""Bodies go out again byte for byte, come back unchanged, and are held only up to a limit."""

import gzip
import io
import itertools

import pytest

from onceward.client import OutcomeUnknown
from onceward.core.errors import InvalidRequest, RequestTooLarge
from tests.client.scripted import answer, cut, hang, head, raw

DATA = bytes(range(256)) * 1000


@pytest.mark.parametrize(
    "body",
    [
        lambda: {"content": (piece for piece in [DATA[:9], b"", DATA[9:]])},
        lambda: {"content": io.BytesIO(DATA)},
        lambda: {"files": {"scan": ("scan.bin", io.BytesIO(DATA))}},
    ],
    ids=["generator", "file", "multipart"],
)
def test_a_streamed_body_is_sent_again_after_a_503(client, server, body):
    server.script(503, 201)
    assert client.post(server.url, **body()).status_code == 201
    first, second = server.seen
    assert DATA in first.body
    assert first[:4] == second[:4]


def test_a_file_follows_a_redirect(client, server):
    server.script(answer(307, {"Location": "/b"}), 201)
    client.post(server.url, content=io.BytesIO(DATA))
    assert [seen.body for seen in server.seen] == [DATA] * 2


def test_an_endless_stream_is_refused_before_anything_is_sent(connect, server):
    client, taken = connect(max_body_bytes=1000), itertools.count()
    request = client.build("POST", server.url, content=(b"x" * 100 for _ in taken))
    with pytest.raises(RequestTooLarge, match="max_body_bytes"):
        client.send(request)
    with pytest.raises(InvalidRequest, match="partly read"):
        client.send(request)
    assert (next(taken), server.connections) == (11, [])


def test_the_limit_spares_bytes_and_other_origins(connect, server, other):
    client = connect(max_body_bytes=10)
    client.post(server.url, content=iter([b"0123456789"]))
    client.post(server.url, content=DATA)
    client.post(other.url, content=iter([DATA]))
    assert [seen.body for seen in server.seen + other.seen] == [b"0123456789", DATA, DATA]


@pytest.mark.parametrize("limit", [10, 10**7], ids=["too long to hold", "held"])
def test_answers_come_back_unchanged(connect, server, limit):
    client = connect(max_body_bytes=limit)
    chunked = head(201, {"Transfer-Encoding": "chunked", "Connection": "close"})
    server.script(
        answer(201, {"Set-Cookie": "a=b"}, DATA),
        answer(201, {"Content-Encoding": "gzip"}, gzip.compress(DATA)),
        answer(204, body=b""),
        raw(chunked + b"%x\r\n%s\r\n0\r\n\r\n" % (len(DATA), DATA)),
    )
    assert [client.post(server.url).content for _ in range(4)] == [DATA, DATA, b"", DATA]
    assert server.seen[1].headers["cookie"] == "a=b"
    assert len(server.connections) == 1


def test_an_answer_cut_off_past_the_limit_is_an_unknown_outcome(connect, server):
    server.script(cut(sent=DATA), 201)
    client = connect(max_body_bytes=10)
    request = client.build("POST", server.url)
    with pytest.raises(OutcomeUnknown) as raised:
        client.send(request)
    client.send(request)
    assert server.keys == [raised.value.key] * 2


def test_an_event_stream_is_not_held(client, server):
    server.script(hang(head(200, {"Content-Type": "text/event-stream"}) + b"data: 1\n\n"))
    assert client.first_piece(server.url) == b"data: 1\n\n"
