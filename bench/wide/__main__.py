"""Runs the sections, in the tests' environment, which has every driver."""

import asyncio
import sys

import click

from bench.harness import Settings, Stage
from bench.wide import drivers, features, inputs, servers, sizes
from tests.support import programs

SECTIONS = {
    "start-up": servers.start_up,
    "bodies": inputs.bodies,
    "values": inputs.values,
    "drivers": drivers.each_driver,
    "features": features.each_feature,
    "tables": sizes.larger_tables,
    "connections": servers.connections,
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SECTIONS)))
def main(names: tuple[str, ...]) -> None:
    """Run the named sections, or all. `python -m bench` has the peers, the adapters and the relay."""
    if programs.main(["postgres", "wrk", programs.MYSQL_FLAVOUR]):
        sys.exit(1)
    with Stage(Settings()) as stage:
        for name in names or SECTIONS:
            asyncio.run(SECTIONS[name](stage))


main(prog_name="python -m bench.wide")
