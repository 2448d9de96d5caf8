"""Install the pinned dependencies into .venv-test, and any missing server, then run the tests.

    python scripts/test.py [--no-install] [--oldest | --newest] [arguments of pytest]

Servers come from apt-get, for root or with passwordless sudo, or else from conda-forge when micromamba is
present. Debian's packages also enable their own system services, which the tests do not use. With
--no-install no server is installed, and tests that lack theirs are skipped. `-n 0` runs in one process.

--oldest and --newest test against those supported versions of every library, in environments of their own.
They run the sample in tests/support/sample.py, unless given paths: `--oldest tests` runs everything.
--newest needs Python 3.13 or later.
"""

import os
import subprocess
import sys

from environment import ROOT, become, prepare

OWN_OPTIONS = ("--no-install", "--oldest", "--newest")


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(__doc__, flush=True)
    versions = next((name for name in ("oldest", "newest") if f"--{name}" in arguments), None)
    if versions == "newest" and sys.version_info < (3, 13):
        sys.exit(f"--newest needs Python 3.13 or later, and this is {sys.version.split()[0]}.")
    python = prepare(versions or "test", requirements=f"requirements/{versions or 'dev'}.txt")
    os.chdir(ROOT)
    if not {"--no-install", "-h", "--help"} & set(arguments):
        subprocess.run([python, "-m", "tests.support.programs"])  # what stays missing is skipped
    for_pytest = [argument for argument in arguments if argument not in OWN_OPTIONS]
    if versions and not any(argument.removeprefix("./").startswith("tests") for argument in for_pytest):
        for_pytest.append("--sample")
    become([python, "-m", "pytest", "-n", "2", "--dist", "worksteal", "-rfEs", *for_pytest])


if __name__ == "__main__":
    main(sys.argv[1:])
