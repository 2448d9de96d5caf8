"""HTTP load from wrk, on one thread.

wrk corrects its percentiles for requests that a slow answer kept it from sending. It abandons those in
flight when the time is up, which understates a slow server in a short run.
"""

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.support.programs import find

SCRIPT = Path(__file__).with_suffix(".lua")
TIMEOUT_SECONDS = 30


@dataclass
class Run:
    answers: list[tuple[int, bytes]]  # status and body
    sent: int
    seconds: float
    p50_ms: float
    p99_ms: float
    socket_errors: int


def key_for(serial: int) -> str:
    """The Idempotency-Key that the script sends with this serial number. Keys scatter, as real ones do."""
    return f"{serial % 2**21 * 2654435761 % 2**32:08x}-0000-4000-8000-{serial:012d}"


def post(
    url: str,
    templates: Sequence[str],
    *,
    headers: Mapping[str, str],
    first_serial: int,
    cycle: int = 0,
    connections: int,
    seconds: int,
) -> Run:
    """Send requests numbered from `first_serial`; with `cycle`, only that many, over and over.

    Request n has the body `templates[n % len(templates)]`: one line, with n in place of its one `{serial}`.
    """
    with tempfile.TemporaryDirectory(prefix="onceward-wrk-") as folder:
        templates_file, answers_file = Path(folder, "templates"), Path(folder, "answers")
        templates_file.write_text("\n".join(templates))
        command = [find("wrk"), "-t1", f"-c{connections}", f"-d{seconds}s", f"--timeout={TIMEOUT_SECONDS}s"]
        command += [f"--header={name}: {value}" for name, value in headers.items()]
        command += ["-s", SCRIPT, url, "--", templates_file, answers_file, str(first_serial), str(cycle)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds + TIMEOUT_SECONDS)
        if done.returncode:
            raise RuntimeError(f"wrk failed: {done.stderr}")
        records = answers_file.read_bytes().split(b"\0")[:-1]
    answers = [(int(record[:3]), record[4:]) for record in records]
    return Run(answers, **json.loads(done.stdout.splitlines()[-1]))
