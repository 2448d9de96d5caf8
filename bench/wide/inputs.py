"""What depends on the size and shape of the input. A growth of 10 is in proportion."""

import json
import random
from functools import partial
from hashlib import sha256

from bench.harness import Stage
from bench.tables import Table
from bench.wide.timing import cost
from onceward import Preconditions
from onceward.core.fingerprint import fingerprint_payload
from onceward.core.records import decode_result, encode_result
from onceward.web import fingerprint_request

JSON, FORM, MULTIPART = (
    "application/json",
    "application/x-www-form-urlencoded",
    "multipart/form-data; boundary=b",
)
SIZES = (100, 10_000, 1_000_000, 10_000_000)
chooser = random.Random(0)


def word() -> str:
    return f"{chooser.getrandbits(48):x}"


def order() -> dict:
    return {"sku": word(), "quantity": chooser.randrange(99), "price": round(chooser.uniform(1, 999), 2)}


def nested() -> str:
    return f'{{"{word()[:2]}":' * 100 + "1" + "}" * 100


def repeated(piece, size_bytes: int, opening="[", between=",", closing="]") -> bytes:
    sample = [piece() for _ in range(200)]
    times = max(size_bytes * len(sample) // len(between.join(sample).encode()), 1)
    return (opening + between.join(sample[n % len(sample)] for n in range(times)) + closing).encode()


def part(content: bytes) -> bytes:
    return b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n' % (word().encode(), content)


def parts(size_bytes: int, each_bytes: int) -> bytes:
    times = max(size_bytes // each_bytes, 1)
    return b"".join(part(chooser.randbytes(size_bytes // times)) for _ in range(times)) + b"--b--\r\n"


BODIES = {
    "JSON records": (JSON, partial(repeated, lambda: json.dumps(order()))),
    "JSON records, indented": (JSON, partial(repeated, lambda: json.dumps(order(), indent=2))),
    "JSON, one wide object": (JSON, lambda size: json.dumps({word(): 1 for _ in range(size // 19)}).encode()),
    "JSON, 100 deep": (JSON, partial(repeated, nested)),
    "JSON, long decimals": (
        JSON,
        partial(repeated, lambda: repr(chooser.random() * 10 ** chooser.randrange(-9, 25))),
    ),
    "JSON, escaped text": (JSON, partial(repeated, lambda: json.dumps(f"Żółć {word()} 請求書\n"))),
    "form": (
        FORM,
        partial(repeated, lambda: f"{word()}={word() * 8}+%C3%A9", opening="", between="&", closing=""),
    ),
    "multipart, one file": (MULTIPART, lambda size: parts(size, size)),
    "multipart, 2 kB parts": (MULTIPART, lambda size: parts(size, 2000)),
    "bytes": ("application/pdf", chooser.randbytes),
}


async def bodies(stage: Stage) -> None:
    """The control is json.loads for JSON, which any handler pays, and otherwise SHA-256."""
    table = Table("fingerprint: CPU us", "100 B", "10 kB", "1 MB", "10 MB", "growth", "1 MB / control")
    for name, (content_type, make) in BODIES.items():
        made = [make(size_bytes) for size_bytes in SIZES]
        fingerprint = partial(fingerprint_request, "POST", "/orders", b"", content_type)
        costs = [
            (await cost(partial(fingerprint, body), 0.05, warm_up=len(body) < 2e6)).cpu_us for body in made
        ]
        control = await cost(partial(json.loads if content_type == JSON else sha256, made[2]), 0.05)
        table.add(name, *costs, costs[3] / costs[2], costs[2] / control.cpu_us)
    table.show()


async def values(stage: Stage) -> None:
    """The control is json.dumps of the same value."""
    signer = Preconditions([b"secret"])

    def token(versions: dict) -> None:
        made = signer.token(versions, scope="bench", purpose="pay")
        signer.check_token(made, versions, scope="bench", purpose="pay")

    def orders(count: int) -> list[dict]:
        return [order() for _ in range(count)]

    table = Table("values: CPU us", "1", "1,000", "10,000", "growth", "1,000 / control")
    for name, make, use in [
        ("payload's fingerprint", orders, fingerprint_payload),
        ("result, stored and read", orders, lambda value: decode_result(encode_result(value, 1 << 20))),
        ("token, made and checked", lambda count: {word(): 7 for _ in range(count)}, token),
    ]:
        made = [make(count) for count in (1, 1000, 10_000)]
        costs = [(await cost(partial(use, value))).cpu_us for value in made]
        control = await cost(partial(json.dumps, made[1]))
        table.add(name, *costs, costs[2] / costs[1], costs[1] / control.cpu_us)
    table.show()
