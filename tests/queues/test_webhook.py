"""The three ways to send a webhook, against a receiver on loopback and the reference verifier."""

import asyncio
import contextlib
import random
import ssl
import subprocess

import httpx
import pytest
import standardwebhooks

from onceward import Delivery, SendFailed, SetupError
from onceward.hops.webhook import AsyncWebhook, Webhook, new_secret
from tests.queues.receivers import OK, HttpReceiver, answer

pytestmark = pytest.mark.anyio

SECRET = new_secret()
EVENT = Delivery("evt_1", 'or"der', '{"name":"Zoë"}'.encode(), None, 1)


@pytest.fixture
def receiver():
    with HttpReceiver() as server:
        yield server


@pytest.fixture(params=["sync", "async", "async-httpx"])
async def sender(request):
    """`await sender(url)` gives an async function that sends one event."""
    async with contextlib.AsyncExitStack() as stack:

        async def make(url, secret=SECRET):
            if request.param == "sync":
                send = stack.enter_context(Webhook(url, secret=secret))
                return lambda event: asyncio.to_thread(send, event)
            client = None
            if request.param == "async-httpx":
                eager = httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(), follow_redirects=True)
                client = await stack.enter_async_context(eager)
            return await stack.enter_async_context(AsyncWebhook(url, secret=secret, client=client))

        yield make


async def test_each_secret_verifies_and_the_connection_is_kept(sender, receiver, caplog):
    caplog.set_level("INFO")
    old = new_secret()
    url = receiver.url.replace("//", "//user:p%40ss@") + "/hooks/é?a=1#part"
    send = await sender(f" {url}\n", secret=[SECRET, f" {old.removeprefix('whsec_').rstrip('=')}\r\n"])
    await send(EVENT)
    await send(EVENT)
    first, second = receiver.received
    for secret in (SECRET, old):
        verified = standardwebhooks.Webhook(secret).verify(first.body, first.headers)
        assert verified == {"type": 'or"der', "data": {"name": "Zoë"}}
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        standardwebhooks.Webhook(new_secret()).verify(first.body, first.headers)
    assert first.headers["idempotency-key"] == first.headers["webhook-id"] == "evt_1"
    assert (first.path, first.headers["authorization"]) == ("/hooks/%C3%A9?a=1", "Basic dXNlcjpwQHNz")
    assert (second.body, second.port) == (first.body, first.port)
    assert "p%40ss" not in caplog.text


async def test_only_a_2xx_is_acceptance(sender, receiver):
    send = await sender(receiver.url)
    for raw, final, delay_s in [
        (answer(307, f"Location: {receiver.url}/elsewhere"), False, 0),
        (answer(302, "Location: /elsewhere"), False, 0),
        (answer(401, body=b"private"), False, 0),
        (answer(410), True, 0),
        (answer(429, "retry-AFTER:  7 "), False, 7),
        (answer(503, "Retry-After: " + "9" * 5000), False, 0),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + answer(500), False, 0),
    ]:
        receiver.answer = lambda request, raw=raw: raw
        with pytest.raises(SendFailed, match=r"^The receiver answered \d{3}[a-z, ]*\.$") as failed:
            await send(EVENT)
        assert (failed.value.final, failed.value.delay_s) == (final, delay_s)
    assert [request.path for request in receiver.received] == ["/"] * 7


async def test_any_shape_of_success_is_taken_without_waiting_for_its_body(sender, receiver):
    send = await sender(receiver.url)
    chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"
    for raw in [
        b"HTTP/1.0 200 OK\r\n\r\nuntil the end",
        chunked + b"0\r\n\r\n",
        chunked,
        answer(202, body=b"x" * 5_000_000),
        OK,
    ]:
        receiver.answer = lambda request, raw=raw: raw
        await send(EVENT)
    assert len(receiver.received) == 5


async def test_silence_and_noise_are_failures(sender, receiver):
    send = await sender(receiver.url)
    for raw in [b"", b"220 mail\r\n", b"HTTP/1.0 200", b"HTTP/1.1 200 OK\r\nX: " + b"x" * 1_000_000]:
        receiver.answer = lambda request, raw=raw: raw
        with pytest.raises((SendFailed, httpx.TransportError)):
            await send(EVENT)


async def test_a_spare_answer_is_never_taken_for_the_next_events(receiver):
    async with AsyncWebhook(receiver.url, secret=SECRET) as send:
        for spare in (OK, OK[:-1]):
            receiver.answer = lambda request, spare=spare: OK + spare
            await send(EVENT)
            receiver.answer = lambda request: b"\n" + answer(500, "Connection: close")
            with pytest.raises(SendFailed, match="500"):
                await send(EVENT)


async def test_a_damaged_refusal_never_passes_for_success(receiver):
    chance = random.Random(3)
    async with AsyncWebhook(receiver.url, secret=SECRET) as send:
        for _ in range(150):
            raw = bytearray(answer(555, "Retry-After: 3", body=b"no").replace(b"1.1", b"1.0"))
            for _ in range(chance.randint(1, 3)):
                raw[chance.randrange(8, len(raw))] = chance.choice(b"\0\r\n :\xb2\xff19a-")
            damaged = bytes(raw[: chance.randint(20, 80)])
            receiver.answer = lambda request, damaged=damaged: damaged
            with pytest.raises(SendFailed):
                await send(EVENT)


async def test_an_answer_reads_the_same_however_the_network_splits_it():
    chance = random.Random(5)
    hints = b"HTTP/1.1 103 Early Hints\r\nRetry-After: 99\r\n\r\n"
    chunked = b"HTTP/1.1 503 X\r\nTransfer-Encoding: chunked\r\nRetry-After: 7\r\n\r\n%x\r\n%b\r\n0\r\n\r\n"
    shapes = [(hints + answer(500, body=OK), 500, 0), (chunked % (len(OK), OK), 503, 7)]
    pieces, served = [], []

    async def serve(reader, writer):
        served.append(asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"}}"):
                for piece in pieces:
                    writer.write(piece)
                    await asyncio.sleep(0)

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with AsyncWebhook(url, secret=SECRET) as send:
            for raw, status, delay_s in shapes * 100:
                cuts = sorted(chance.sample(range(1, len(raw)), chance.randint(0, 30)))
                pieces = [raw[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
                with pytest.raises(SendFailed, match=str(status)) as failed:
                    await send(EVENT)
                assert failed.value.delay_s == delay_s
        await asyncio.wait(served)


async def test_endless_interim_answers_are_cut_short(receiver):
    receiver.answer = lambda request: b"HTTP/1.1 100 Continue\r\n\r\n" * 100_000 + OK
    async with AsyncWebhook(receiver.url, secret=SECRET) as send:
        with pytest.raises(SendFailed):
            await send(EVENT)


async def test_a_certificate_is_verified(sender, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    more = ["subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*make.split(), *more], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with HttpReceiver(tls=tls) as receiver:
        with pytest.raises((ssl.SSLCertVerificationError, httpx.ConnectError)):
            await (await sender(receiver.url))(EVENT)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        await (await sender(receiver.url))(EVENT)
        assert len(receiver.received) == 1


@pytest.mark.parametrize("kind", [Webhook, AsyncWebhook])
def test_a_bad_url_or_secret_is_refused_without_being_quoted(kind):
    for url in [
        "",
        "localhost:80",
        "ftp://u:hunter2@h/",
        "http://",
        "http://h:99999/",
        "http://h/\r\nX: y",
        None,
    ]:
        with pytest.raises(SetupError, match=r"^A webhook's URL must read like https://host/path\.$"):
            kind(url, secret=SECRET)
    for secret in ["", "hunter2", "whsec_c2hvcnQ=", "whsec_" + "é" * 40, [], None, b"x" * 32]:
        with pytest.raises(SetupError, match="random bytes in base64") as refused:
            kind("http://127.0.0.1/", secret=secret)
        assert "hunter2" not in str(refused.value)
