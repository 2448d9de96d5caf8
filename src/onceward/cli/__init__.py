"""The `onceward` command. Modules here parse options and print; they hold no rules."""

from importlib import import_module
from typing import Any

import click

# Each command is imported only when it runs, so that none pays for another's dependencies.
_COMMANDS = ("serve", "tenants", "migrate", "keys", "operations", "events", "audit", "check")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"onceward.cli.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        """A bad option gets one line, without the usage above it."""
        try:
            return super().invoke(ctx)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            raise click.UsageError(" ".join(error.format_message().split())) from None


@click.group(cls=_LazyGroup)
@click.version_option(package_name="onceward")
def main() -> None:
    """Make retries safe."""
