import re
import subprocess
import sys

from tests.support.processes import accepts_connections
from tests.support.programs import ROOT, find


def test_the_cluster_fails_over_on_command_and_leaves_nothing_running():
    find("patroni"), find("etcd")
    command = [sys.executable, "-m", "tests.cluster.console"]
    done = subprocess.run(
        command, input="Kill\nquit\n", capture_output=True, text=True, cwd=ROOT, timeout=280
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"node1 is down.*\nThe primary is node[23]", done.stdout)
    ports = re.findall(r"127\.0\.0\.1:(\d+)", done.stdout)
    assert [accepts_connections(int(port)) for port in ports] == [False] * 3
