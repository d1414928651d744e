"""Commands on the journal as a whole: backup, verify, restore."""

from pathlib import Path

import click

from tallynode.client.failure import Failure
from tallynode.node.cli import completion
from tallynode.node.cli.format import Record, count
from tallynode.node.cli.invocation import Invocation, command, local_failures, text


@command("backup")
@click.argument("file", type=text, shell_complete=completion.files)
def backup(invocation: Invocation, file: str) -> None:
    """Write a consistent copy of the journal, running or not."""
    from tallynode.client.connection import NoDaemon

    path = Path(file).absolute()
    try:
        copy = invocation.daemon.post("/v1/backup", file=text(str(path)))
    except NoDaemon:
        from tallynode.node.recovery import offline

        with local_failures():
            copy = offline.backup(invocation.directory, path)
    invocation.answer(copy, lambda c: [f"Wrote {c['file']} ({count(c['bytes'], 'byte')})."])


def _audit(audit: Record) -> list[str]:
    checked = f"Checked {count(audit['tasks'], 'task')} and {count(audit['orders'], 'order')}"
    return [*audit["problems"], f"{checked}: all is well." if audit["ok"] else f"{checked}."]


@command("verify")
def verify(invocation: Invocation) -> None:
    """Audit the journal's invariants, running or not."""
    from tallynode.client.connection import NoDaemon

    try:
        audit = invocation.daemon.post("/v1/verify")
    except NoDaemon:
        from tallynode.node.recovery import offline

        with local_failures():
            audit = offline.verify(invocation.directory)
    invocation.answer(audit, _audit)
    if not audit["ok"]:
        raise Failure(
            "verify_failed", f"the audit found {count(len(audit['problems']), 'problem')}"
        )


def _restored(result: Record, unresolved: str) -> list[str]:
    queued = f"{count(result['tasks'], 'unfinished task')} and {count(result['orders'], 'order')}"
    lines = [f"Restored. Queued for you to resolve: {queued}."]
    if result["previous"]:
        lines.append(f"The journal that was there is now {result['previous']}.")
    return [*lines, f"Start the daemon, then see:  {unresolved}"]


@command("restore")
@click.argument("file", shell_complete=completion.files)
def restore(invocation: Invocation, file: str) -> None:
    """Replace the journal with a backup; stop the daemon first.

    Whatever the backup holds unfinished is queued in `unresolved`.
    """
    from tallynode.node.recovery import offline

    with local_failures():
        result = offline.restore(invocation.directory, Path(file).absolute())
    invocation.answer(result, lambda _: _restored(result, invocation.spell("unresolved")))


COMMANDS = [backup, verify, restore]
