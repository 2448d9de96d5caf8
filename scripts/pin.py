"""Regenerate the pinned requirements, for every platform and supported Python. Needs uv.

    python scripts/pin.py [--upgrade | --upgrade-package NAME]

Without an option, existing pins stay where they can.
"""

import shutil
import subprocess
import sys

from environment import ROOT

SOURCES = {
    "requirements/dev.txt": ["--group", "dev"],
    "bench/requirements.txt": ["bench/requirements.in"],
}


def main(options: list[str]) -> None:
    uv = shutil.which("uv") or sys.exit("This needs uv: run `pip install uv`.")
    compile_pins = [uv, "pip", "compile", "--quiet", "--universal", "--python-version=3.11", "--no-annotate"]
    compile_pins += ["--custom-compile-command=python scripts/pin.py", "pyproject.toml", "--all-extras"]
    for output, sources in SOURCES.items():
        if status := subprocess.run([*compile_pins, *sources, "-o", output, *options], cwd=ROOT).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main(sys.argv[1:])
