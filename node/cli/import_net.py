"""The command that takes over from Net: import."""

import time
from pathlib import Path

import click

from tallynode.node.cli.format import Record, count, section
from tallynode.node.cli.invocation import Invocation, command, local_failures, text
from tallynode.node.cli.terminal import table

_MAX_LISTED = 20
_KINDS = {
    "journal": "admission journal",
    "engine": "payment engine store",
    "billing": "billing log",
    "purchases": "purchases",
    "policy": "spend policy",
}


def _lines(report: Record, dry_run: bool) -> list[str]:
    lines = table(
        [(f"{_KINDS[it['kind']]}:", it["file"]) for it in report["stores"]]
        + [("not a store:", file) for file in report["ignored"]]
    )
    lines += section([f"Not this node's: {what}" for what in report["others"]])
    unhonoured = report["unhonoured"]
    listed = [f"{it['task_id']} of {it['owner']} cannot run. {it['why']}" for it in unhonoured]
    if len(listed) > _MAX_LISTED:
        listed[_MAX_LISTED:] = [f"And {len(listed) - _MAX_LISTED} more, which --json lists."]
    added = f"{count(report['tasks'], 'task')} and {count(report['orders'], 'order')}"
    summary = [f"Would import {added}. Nothing was changed." if dry_run else f"Imported {added}."]
    for name, words in (
        ("already_imported", "Imported before"),
        ("left_behind", "Left behind, with no money owed and no run to remember"),
        ("unresolved", "For `tallynode unresolved`, once the daemon runs"),
    ):
        if report[name]:
            summary.append(f"{words}: {report[name]}.")
    return [*lines, *section(listed), *section(summary)]


@command("import")
@click.argument("sources", metavar="DIR_OR_FILE...", type=text, nargs=-1, required=True)
@click.option("--dry-run", is_flag=True, help="Say what would be imported, and change nothing.")
def import_(invocation: Invocation, sources: tuple[str, ...], dry_run: bool) -> None:
    """Take over the tasks, payments and purchases of a Net node.

    Stop both Net and this node first. Everything is imported, or nothing.
    """
    import msgspec

    from tallynode.node.net_import.importer import import_stores
    from tallynode.node.recovery import offline

    with local_failures():
        config = offline.check(invocation.config_path)
        report = import_stores(config, list(map(Path, sources)), time.time_ns(), dry_run=dry_run)
    invocation.answer(msgspec.to_builtins(report), lambda it: _lines(it, dry_run))


COMMANDS = [import_]
