"""The benchmark's command line."""

import dataclasses
import importlib
import pkgutil
import sys
from datetime import UTC, datetime
from pathlib import Path

import click

from bench import report, suites
from bench.harness import Settings, Stage, Suite, run_suite
from tests.support import programs

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]
POSITIVE = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(SUITES))
@click.option("--seconds", type=POSITIVE, default=Settings.seconds, help="Length of each measurement.")
@click.option("--warm-up-seconds", type=POSITIVE, default=Settings.warm_up_seconds, help="Load before each.")
@click.option("--rounds", type=POSITIVE, default=Settings.rounds, help="Measurements behind each median.")
@click.option("--connections", type=POSITIVE, default=Settings.connections, help="Concurrent clients.")
@click.option("--accounts", type=click.IntRange(min=2), default=Settings.accounts, help="Accounts to open.")
@click.option(
    "--redis-fsync",
    type=click.Choice(["everysec", "always"]),
    default=Settings.redis_fsync,
    help="everysec favours the peers on Redis; always matches PostgreSQL's durability.",
)
@click.option("--slices", is_flag=True, help="A contestant and its control take turns ten times a second.")
@click.option("--only", metavar="NAME,...", help="Run these contestants alone.")
@click.option("--loads", metavar="NAME,...", help="Run these loads alone.")
@click.option("--list", "list_only", is_flag=True, help="Show each suite's contestants and loads.")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="[default: bench/results/]")
def main(
    names: tuple[str, ...],
    only: str | None,
    loads: str | None,
    list_only: bool,
    output: Path | None,
    **options,
) -> None:
    """Run the named suites, or all. Exits with 1 if a contestant fails to run or to verify."""
    chosen = {name: importlib.import_module(f"bench.suites.{name}").SUITE for name in names or SUITES}
    chosen = _narrow(_narrow(chosen, "contestants", only), "loads", loads)
    if list_only:
        for name, suite in chosen.items():
            click.echo(
                f"{name}\n  contestants: {', '.join(suite.contestants)}\n  loads: {', '.join(suite.loads)}"
            )
        return
    if programs.main(["postgres", "redis", "wrk"]):
        sys.exit(1)

    output = output or programs.ROOT / "bench" / "results" / f"{datetime.now(UTC):%Y%m%d-%H%M%S}.json"
    results = {}
    with Stage(Settings(**options)) as stage:
        for name, suite in chosen.items():
            results[name] = report.summarise(suite, run_suite(suite, stage))
            report.show(name, results[name])
            report.save(output, stage, results)
    click.echo(f"Saved to {output}")
    sys.exit(1 if any(result["failures"] for result in results.values()) else 0)


def _narrow(chosen: dict[str, Suite], field: str, listed: str | None) -> dict[str, Suite]:
    """Keep the listed contestants or loads, and the suites that have any of them."""
    if listed is None:
        return chosen
    wanted = {name.strip() for name in listed.split(",")}
    known = {name for suite in chosen.values() for name in getattr(suite, field)}
    if unknown := wanted - known:
        raise click.UsageError(f"No {field} named {sorted(unknown)}. Choose from: {', '.join(sorted(known))}")
    narrowed = {}
    for name, suite in chosen.items():
        if kept := [entry for entry in getattr(suite, field) if entry in wanted]:
            value = {entry: suite.contestants[entry] for entry in kept} if field == "contestants" else kept
            narrowed[name] = dataclasses.replace(suite, **{field: value})
    return narrowed
