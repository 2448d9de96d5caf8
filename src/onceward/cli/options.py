"""Options that several commands share."""

import re
from collections.abc import Callable
from typing import Any

import click

_UNIT_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,9})?) *(ms|s|m|h|d)")
_CENTURY_S = 100 * 365 * 86400


def option[Command: Callable[..., Any]](
    name: str, *declarations: str, **settings: Any
) -> Callable[[Command], Command]:
    """An option that also reads ONCEWARD_<OPTION>."""
    variable = "ONCEWARD_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(name, *declarations, envvar=variable, show_envvar=True, show_default=True, **settings)


class Duration(click.types.StringParamType):
    """Gives seconds."""

    name = "duration"

    def __init__(self, *, may_be_zero: bool = False) -> None:
        self._least_s = 0 if may_be_zero else 0.001

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        text = str(value).strip().lower()
        match = _DURATION.fullmatch("0s" if text == "0" else text)
        if not match:
            self.fail(f"{value!r} is not a duration such as 500ms, 2s, 10m, 24h or 7d.", param, ctx)
        seconds = round(float(match[1]) * _UNIT_S[match[2]], 6)
        if not self._least_s <= seconds <= _CENTURY_S:
            self.fail(f"{value!r} is not between {self._least_s * 1000:g}ms and 100 years.", param, ctx)
        return seconds


db_option = option(
    "--db", default="sqlite:///onceward.db", metavar="URL", help="sqlite:///file, or a postgresql:// URL."
)
