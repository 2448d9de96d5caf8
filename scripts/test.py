"""Install the pinned dependencies into .venv-test, and any missing server, then run the tests.

    python scripts/test.py [--no-install] [--oldest] [arguments of pytest]

Servers come from apt-get, for root or with passwordless sudo, or else from conda-forge when micromamba is
present. Debian's packages also enable their own system services, which the tests do not use. With
--no-install no server is installed, and tests that lack theirs are skipped. `-n 0` runs in one process.

The pins are each library's newest release. --oldest tests against the oldest that is supported, in an
environment of its own. It runs the sample in tests/support/sample.py, unless given paths, such as `tests`.
"""

import os
import subprocess
import sys

from environment import ROOT, become, prepare

OWN_OPTIONS = ("--no-install", "--oldest")


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(__doc__, flush=True)
    oldest = "--oldest" in arguments
    name, pins = ("oldest", "oldest") if oldest else ("test", "dev")
    python = prepare(name, requirements=f"requirements/{pins}.txt")
    os.chdir(ROOT)
    if not {"--no-install", "-h", "--help"} & set(arguments):
        subprocess.run([python, "-m", "tests.support.programs"])  # what stays missing is skipped
    for_pytest = [argument for argument in arguments if argument not in OWN_OPTIONS]
    if oldest and not any(argument.removeprefix("./").startswith("tests") for argument in for_pytest):
        for_pytest.append("--sample")
    become([python, "-m", "pytest", "-n", "2", "--dist", "worksteal", "-rfEs", *for_pytest])


if __name__ == "__main__":
    main(sys.argv[1:])
