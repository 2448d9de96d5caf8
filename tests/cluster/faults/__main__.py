"""The long run of the fault suite. Exit status 1 means a violation."""

import argparse
import functools
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.cluster.faults import checker
from tests.cluster.faults.nemesis import schedule
from tests.cluster.faults.run import run
from tests.cluster.faults.targets import TARGETS
from tests.cluster.faults.worker import BUGS
from tests.support.cluster import Cluster


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.cluster.faults", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--operations", type=int, default=100_000, help="at least this many")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="fixes the faults' order")
    parser.add_argument("--bug", choices=BUGS, default="", help="plant a bug in the workers")
    options = parser.parse_args()
    faults, report = schedule(options.seed, options.faults), functools.partial(print, flush=True)
    report(f"Seed {options.seed}")
    with Cluster() as cluster:
        settings = {"seed": options.seed, "operations": options.operations, "bug": options.bug}
        history = run(cluster, options.target, faults=faults, report=report, **settings)
    folder = Path(tempfile.mkdtemp(prefix="onceward-faults-"))
    (folder / "workers.log").write_text(history.worker_output)
    with (folder / "history.jsonl").open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in [history.books, *history.requests])
    report(f"The history and the workers' output are in {folder}")
    report(f"{history.operations} operations, {len(faults)} faults: {dict(Counter(faults))}")
    report(f"Statuses: {dict(Counter(request['status'] or 'lost' for request in history.requests))}")
    return checker.main(file.name)


if __name__ == "__main__":
    sys.exit(main())
