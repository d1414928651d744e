"""The `import` command, which moves a Net node's stores into the journal."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tallynode.node.cli.support.arguments import text
from tallynode.node.cli.support.format import count, section
from tallynode.node.cli.support.invocation import Invocation, command, local_failures
from tallynode.node.cli.support.terminal import table

if TYPE_CHECKING:
    from tallynode.node.net_import.importer import ImportReport


_MAX_LISTED = 20
_KINDS = {
    "journal": "admission journal",
    "engine": "payment engine store",
    "billing": "billing log",
    "purchases": "purchases",
    "policy": "spend policy",
}


def _report_lines(report: "ImportReport", dry_run: bool) -> list[str]:
    lines = table(
        [(f"{_KINDS[store.kind]}:", store.file) for store in report.stores]
        + [("not a store:", file) for file in report.ignored]
    )
    lines += section([f"Not this node's: {records}" for records in report.others])
    listed = [
        f"{task.task_id} of {task.owner} cannot run. {task.why}" for task in report.unhonoured
    ]
    if len(listed) > _MAX_LISTED:
        listed[_MAX_LISTED:] = [f"And {len(listed) - _MAX_LISTED} more, which --json lists."]
    added = f"{count(report.tasks, 'task')} and {count(report.orders, 'order')}"
    summary = [f"Would import {added}. Nothing was changed." if dry_run else f"Imported {added}."]
    for number, label in (
        (report.already_imported, "Imported before"),
        (report.left_behind, "Left behind, because no money is owed and no task ran"),
        (report.unresolved, "For `tallynode unresolved`, once the daemon runs"),
    ):
        if number:
            summary.append(f"{label}: {number}.")
    if owners := report.owners_without_address:
        shown = ", ".join(owners[:_MAX_LISTED]) + (", …" if len(owners) > _MAX_LISTED else "")
        summary.append(
            "To let these Net nodes reach their tasks, give each a [[peers]] entry with an "
            f"address or calls_from: {shown}."
        )
    return [*lines, *section(listed), *section(summary)]


@command("import")
@click.argument("sources", metavar="DIR_OR_FILE...", type=text, nargs=-1, required=True)
@click.option("--dry-run", is_flag=True, help="Say what would be imported, and change nothing.")
def import_net(invocation: Invocation, sources: tuple[str, ...], dry_run: bool) -> None:
    """Import the tasks, payments and orders of a Net node.

    Stop both Net and this node first. If any part of the import fails, nothing is imported.
    """
    from tallynode.node.net_import.importer import import_stores
    from tallynode.node.recovery import offline

    with local_failures():
        config = offline.check(invocation.config_path)
        report = import_stores(config, list(map(Path, sources)), time.time_ns(), dry_run=dry_run)
    invocation.answer(report, lambda _: _report_lines(report, dry_run))
