"""What scripts/cluster.py runs: a cluster that fails on command."""

import contextlib
import signal
import sys

from tests.support.cluster import Cluster

HELP = """Type a command:
  kill     kill the primary's machine
  freeze   freeze the primary's machine
  heal     bring every node back
  quit     stop, and remove the data (Ctrl-C too)"""


def obey(cluster: Cluster, command: str) -> str:
    if command not in ("kill", "freeze", "heal"):
        return HELP
    if command == "heal":
        cluster.heal()
    elif not cluster.is_settled():
        return "A node is still away, so another failure would stop all commits. Type heal first."
    else:
        old = cluster.primary()
        old.crash() if command == "kill" else old.freeze()
        print(f"{old.name} is down. Waiting for its lease to run out.", flush=True)
    primary = cluster.primary()
    return f"The primary is {primary.name}, on port {primary.port}."


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Starting etcd and three nodes.", file=sys.stderr, flush=True)
    with contextlib.suppress(KeyboardInterrupt), Cluster(fsync=True) as cluster:
        print(f"onceward serve --db {cluster.url()}", HELP, sep="\n\n", flush=True)
        for line in sys.stdin:
            if (command := line.strip().lower()) == "quit":
                return
            print(obey(cluster, command), flush=True)
        signal.pause()  # started in the background, without input


if __name__ == "__main__":
    main()
