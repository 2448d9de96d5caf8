"""Regenerate the pinned requirements, for every platform. Needs uv.

    python scripts/pin.py [--upgrade | --upgrade-package NAME]

Without an option, existing pins stay where they can.
"""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from itertools import chain
from pathlib import Path

from environment import ROOT


def floors() -> str:
    """Each library that the product imports, at the oldest version that it claims to support."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *chain(*project["optional-dependencies"].values())]
    return "\n".join(each.replace(">=", "==") for each in wanted if ">=" in each)


def main(options: list[str]) -> None:
    uv = shutil.which("uv") or sys.exit("This needs uv: run `pip install uv`.")
    compile_pins = [uv, "pip", "compile", "--quiet", "--universal", "--no-annotate"]
    compile_pins += ["--custom-compile-command=python scripts/pin.py", "pyproject.toml", "--all-extras"]
    with tempfile.TemporaryDirectory() as folder:
        (oldest := Path(folder, "floors.txt")).write_text(floors())
        for output, sources in {
            "requirements/dev.txt": ["--group=dev"],
            "requirements/oldest.txt": ["--group=test", f"--constraint={oldest}"],
            "bench/requirements.txt": ["bench/requirements.in"],
        }.items():
            if status := subprocess.run(
                [*compile_pins, *sources, "-o", output, *options], cwd=ROOT
            ).returncode:
                sys.exit(status)


if __name__ == "__main__":
    main(sys.argv[1:])
