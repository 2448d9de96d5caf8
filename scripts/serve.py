"""Install Onceward into .venv-serve and start the transfer service.

python scripts/serve.py [options of `onceward serve`]
"""

import os
import sys

from environment import become, prepare


def main(options: list[str]) -> None:
    settings = [*options, os.environ.get("ONCEWARD_DB", "")]
    uses_postgres = any(setting.removeprefix("--db=").lower().startswith("postgres") for setting in settings)
    python = prepare("serve", extras="asyncpg" if uses_postgres else "")
    become([python, "-m", "onceward", "serve", *options])


if __name__ == "__main__":
    main(sys.argv[1:])
