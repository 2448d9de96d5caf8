"""Start PostgreSQL under Patroni and etcd, with strict synchronous replication, to try a failover on.

    python scripts/cluster.py

Three nodes listen on loopback, without passwords. Their data is removed at the end. The dependencies go
into .venv-test, and missing servers are installed as scripts/test.py installs them.
"""

import os
import subprocess
import sys

from environment import ROOT, become, prepare


def main(arguments: list[str]) -> None:
    if arguments:
        print(__doc__)
        sys.exit(0 if {"-h", "--help"} & set(arguments) else 2)
    python = prepare("test", requirements="requirements/dev.txt")
    os.chdir(ROOT)
    if subprocess.run([python, "-m", "tests.support.programs", "postgres", "patroni", "etcd"]).returncode:
        sys.exit(1)
    become([python, "-m", "tests.cluster.console"])


if __name__ == "__main__":
    main(sys.argv[1:])
