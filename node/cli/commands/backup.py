"""The commands `backup`, `verify` and `restore`, which work on the whole journal."""

from pathlib import Path

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support.arguments import complete_file, text
from tallynode.node.cli.support.format import count
from tallynode.node.cli.support.invocation import Invocation, command, local_failures
from tallynode.wire.admin.maintenance import BACKUP, VERIFY, Audit, BackupRequest


@command("backup")
@click.argument("file", type=text, shell_complete=complete_file)
def backup(invocation: Invocation, file: str) -> None:
    """Write a consistent copy of the journal to FILE. The daemon may be running or stopped."""
    from tallynode.client.connection import NoDaemon

    path = Path(file).absolute()
    try:
        reply = invocation.daemon.call(BACKUP, BackupRequest(text(str(path))))
    except NoDaemon:
        from tallynode.node.recovery import offline

        with local_failures():
            reply = offline.backup(invocation.directory, path)
    invocation.answer(reply, lambda _: [f"Wrote {reply.file} ({count(reply.bytes, 'byte')})."])


def _audit_lines(audit: Audit) -> list[str]:
    checked = f"Checked {count(audit.tasks, 'task')} and {count(audit.orders, 'order')}"
    return [*audit.problems, f"{checked}: all is well." if audit.ok else f"{checked}."]


@command("verify")
def verify(invocation: Invocation) -> None:
    """Check that the journal is consistent. The daemon may be running or stopped."""
    from tallynode.client.connection import NoDaemon

    try:
        audit = invocation.daemon.call(VERIFY)
    except NoDaemon:
        from tallynode.node.recovery import offline

        with local_failures():
            audit = offline.verify(invocation.directory)
    invocation.answer(audit, _audit_lines)
    if not audit.ok:
        raise Failure("verify_failed", f"the audit found {count(len(audit.problems), 'problem')}")


@command("restore")
@click.argument("file", shell_complete=complete_file)
def restore(invocation: Invocation, file: str) -> None:
    """Replace the journal with the backup in FILE. Stop the daemon first.

    Every task and order that is unfinished in the backup is then listed by `unresolved`.
    """
    from tallynode.node.recovery import offline

    with local_failures():
        report = offline.restore(invocation.directory, Path(file).absolute())
    queued = f"{count(report.tasks, 'unfinished task')} and {count(report.orders, 'order')}"
    lines = [f"Restored. Queued for you to resolve: {queued}."]
    if report.previous:
        lines.append(f"The previous journal was kept as {report.previous}.")
    lines.append(f"Start the daemon, then see:  {invocation.command_line('unresolved')}")
    invocation.answer(report, lambda _: lines)
