"""`onceward audit`"""

import time

import click

from onceward.cli.database import with_database
from onceward.cli.options import db_option
from onceward.ledger.audit import audit as audit_books

_PROGRESS_INTERVAL_S = 2


@click.command()
@db_option
def audit(db: str) -> None:
    """Check that debits equal credits, and every balance its entries.

    Exit status: 0 the books are right, 1 they are not, 2 they could not be read.
    """
    due_s = time.monotonic() + _PROGRESS_INTERVAL_S

    def progress(entries: int) -> None:
        nonlocal due_s
        if time.monotonic() >= due_s:
            due_s = time.monotonic() + _PROGRESS_INTERVAL_S
            click.echo(f"Checked {entries:,} entries...", err=True)

    report = with_database(db, lambda once: audit_books(once, progress), must_exist=True)
    for fault in report.faults:
        click.echo(fault)
    if unlisted := report.fault_count - len(report.faults):
        click.echo(f"...and {unlisted:,} more")
    click.echo(
        f"Audit {'FAILED' if report.faults else 'passed'}: tenants {report.tenants}, "
        f"transfers {report.transfers}, entries {report.entries}, "
        f"debits {report.debits}, credits {report.credits}."
    )
    if report.faults:
        raise SystemExit(1)
