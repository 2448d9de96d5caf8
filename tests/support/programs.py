"""Where each outside program is found, and how it is installed. Uses the standard library alone.

`python -m tests.support.programs [NAME...]` installs those that are missing; by default, the test suite's.
"""

import glob
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONDA_PREFIXES = ROOT / ".servers"
INSTALL_TIMEOUT_SECONDS = 900
IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0


class MissingProgram(Exception):
    """A program is not installed. The test suite turns this into a skip."""


@dataclass(frozen=True)
class Program:
    executables: tuple[str, ...]
    apt: str | None = None
    conda: str | None = None
    folders: tuple[str, ...] = ()  # glob patterns, searched before PATH


PROGRAMS = {
    "postgres": Program(
        ("postgres",),
        apt="postgresql",
        conda="postgresql",
        folders=("/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin", "/opt/homebrew/opt/postgresql*/bin"),
    ),
    "mariadb": Program(("mariadbd",), apt="mariadb-server"),
    "mysql": Program(("mysqld",), conda="mysql-server"),
    # Debian's script on PATH insists on the system's own user and data folder.
    "rabbitmq": Program(
        ("rabbitmq-server",),
        apt="rabbitmq-server",
        conda="rabbitmq-server",
        folders=("/usr/lib/rabbitmq/bin",),
    ),
    "pgbouncer": Program(("pgbouncer",), apt="pgbouncer"),
    "chromium": Program(
        ("chromium", "chromium-browser", "google-chrome", "Google Chrome"),
        apt="chromium",
        folders=("/Applications/Google Chrome.app/Contents/MacOS",),
    ),
    "patroni": Program(("patroni",), apt="patroni"),
    "etcd": Program(("etcd",), apt="etcd-server", conda="etcd"),
    "wrk": Program(("wrk",), apt="wrk", conda="wrk"),
    "redis": Program(("redis-server",), apt="redis-server", conda="redis-server"),
}
MYSQL_FLAVOUR = os.environ.get("ONCEWARD_TEST_MYSQL", "mariadb")
USED_BY_TESTS = ["postgres", MYSQL_FLAVOUR, "rabbitmq", "pgbouncer", "chromium", "patroni", "etcd", "wrk"]


def locate(name: str) -> Path | None:
    """The program's executable, or None. ONCEWARD_TEST_<NAME>_BIN names one explicitly."""
    if chosen := os.environ.get(f"ONCEWARD_TEST_{name.upper()}_BIN"):
        return Path(chosen)
    program = PROGRAMS[name]
    folders = [str(CONDA_PREFIXES / name / "bin")]
    for pattern in program.folders:
        folders += sorted(glob.glob(pattern), key=_version_numbers, reverse=True)
    search_path = os.pathsep.join([*folders, os.environ.get("PATH", os.defpath), "/usr/sbin"])
    for executable in program.executables:
        found = shutil.which(executable, path=search_path)
        # MariaDB also installs itself under MySQL's name.
        if found and not (name == "mysql" and Path(found).resolve().name == "mariadbd"):
            return Path(found)
    return None


def find(name: str) -> Path:
    """The program's executable, or MissingProgram with the commands that install it."""
    if found := locate(name):
        return found
    program = PROGRAMS[name]
    ways = []
    if program.apt:
        ways.append(f"`apt-get install {program.apt}`")
    if program.conda:
        ways.append(f"`micromamba create -p .servers/{name} -c conda-forge {program.conda}`")
    raise MissingProgram(
        f"{name} is not installed: run {' or '.join(ways)}, "
        f"or set ONCEWARD_TEST_{name.upper()}_BIN to the path of {program.executables[0]}"
    )


def install(names: list[str]) -> list[str]:
    """Install what is missing where this user can, and return the names that are still missing."""

    def missing() -> list[str]:
        return [name for name in names if not locate(name)]

    from_apt = [name for name in missing() if PROGRAMS[name].apt]
    if from_apt and (apt_get := _apt_get()):
        _succeeds([*apt_get, "update"])
        # One at a time, because a distribution that lacks one package would refuse them all.
        for name in from_apt:
            print(f"Installing {name} with apt-get", flush=True)
            _succeeds([*apt_get, "install", "--yes", "--no-install-recommends", str(PROGRAMS[name].apt)])
    if micromamba := shutil.which("micromamba"):
        for name in missing():
            if package := PROGRAMS[name].conda:
                print(f"Installing {name} from conda-forge into .servers/", flush=True)
                where = ["--prefix", str(CONDA_PREFIXES / name), "--override-channels", "-c", "conda-forge"]
                _succeeds([micromamba, "create", "--yes", "--quiet", *where, package])
    return missing()


def _apt_get() -> list[str] | None:
    if not shutil.which("apt-get"):
        return None
    command = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    if IS_ROOT:
        return command
    if shutil.which("sudo") and subprocess.run(["sudo", "-n", "true"], capture_output=True).returncode == 0:
        return ["sudo", "-n", *command]
    return None


def _succeeds(command: list[str]) -> bool:
    try:
        done = subprocess.run(command, stdout=subprocess.DEVNULL, timeout=INSTALL_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:
        print(error, file=sys.stderr)
        return False
    return done.returncode == 0


def _version_numbers(folder: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", folder)]


def main(names: list[str]) -> int:
    if unknown := set(names) - set(PROGRAMS):
        sys.exit(f"Unknown program {', '.join(sorted(unknown))}: choose from {', '.join(PROGRAMS)}")
    still_missing = install(names)
    for name in still_missing:
        try:
            find(name)
        except MissingProgram as error:
            print(error, file=sys.stderr)
    return 1 if still_missing else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or USED_BY_TESTS))
