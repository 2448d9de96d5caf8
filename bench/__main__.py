"""Move into .venv-bench, where the peers and Onceward share every other library, and run there."""

import os
import sys
from pathlib import Path

from scripts.environment import ROOT, become, prepare

python = prepare("bench", requirements="bench/requirements.txt")
if Path(sys.prefix).resolve() != python.parents[1].resolve():
    os.chdir(ROOT)
    become([python, "-m", "bench", *sys.argv[1:]])

from bench.cli import main  # noqa: E402  (its imports exist only in that environment)

main(prog_name="python -m bench")
