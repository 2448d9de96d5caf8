"""Virtual environments that keep themselves up to date. Uses the standard library alone."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLDEST_PYTHON = (3, 15)


def prepare(name: str, *, requirements: str = "", extras: str = "") -> Path:
    """The Python of `.venv-<name>`, which holds this checkout and the pins in the file `requirements`."""
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"Onceward needs Python 3.15 or later, and this is {sys.version.split()[0]}.")
    folder = ROOT / f".venv-{name}"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp = folder / "installed.sha256"
    inputs = [(ROOT / file).read_bytes() for file in ("pyproject.toml", requirements) if file]
    wanted = hashlib.sha256(repr([sys.version, str(ROOT), extras, inputs]).encode()).hexdigest()
    if python.exists() and stamp.exists() and stamp.read_text() == wanted:
        return python

    print(f"Installing into {folder.name}", file=sys.stderr, flush=True)
    # A new interpreter or an interrupted install leaves a folder that cannot be built upon.
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    if not (stamp.exists() and python.exists() and (os.name == "nt" or (folder / "lib" / version).exists())):
        _run(
            [sys.executable, "-m", "venv", "--clear", folder], "Debian and Ubuntu need python3-venv for this."
        )
    stamp.write_text("")
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    pins = ["--requirement", requirements] if requirements else []
    package = f".[{extras}]" if extras else "."
    _run([*install, *pins, "--editable", package], "The cause is in pip's message above.")
    stamp.write_text(wanted)
    return python


def become(command: list[object]) -> None:
    """Replace this process with the command, so that signals and the exit status are its own."""
    arguments = [str(argument) for argument in command]
    if os.name != "nt":
        os.execv(arguments[0], arguments)
    # On Windows, exec would hand the console back at once.
    with subprocess.Popen(arguments) as child:
        try:
            sys.exit(child.wait())
        except KeyboardInterrupt:
            sys.exit(child.wait())


def _run(command: list[object], advice: str) -> None:
    arguments = [str(argument) for argument in command]
    if subprocess.run(arguments, cwd=ROOT).returncode:
        sys.exit(f"`{' '.join(arguments)}` failed. {advice}")
