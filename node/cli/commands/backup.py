"""The commands `backup`, `verify` and `restore`, which work on the whole journal."""

from pathlib import Path

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support.arguments import complete_file, text
from tallynode.node.cli.support.format import count
from tallynode.node.cli.support.invocation import Invocation, command, local_failures
from tallynode.node.cli.support.terminal import print_note
from tallynode.wire.admin.maintenance import BACKUP, VERIFY, Audit, BackupReply, BackupRequest


def _backup_lines(reply: BackupReply) -> list[str]:
    contents = f", with {count(reply.artifacts, 'artifact')}" if reply.artifacts else ""
    left_out = [f"{ref} was left out: its file is gone or damaged." for ref in reply.missing]
    return [f"Wrote {reply.file} ({count(reply.bytes, 'byte')}){contents}.", *left_out]


@command("backup")
@click.argument("file", type=text, shell_complete=complete_file)
@click.option("--journal-only", is_flag=True, help="Leave out attachments and large results.")
def backup(invocation: Invocation, file: str, journal_only: bool) -> None:
    """Write a consistent copy of the journal, and of the artifacts that are still needed, to FILE.

    The daemon may be running or stopped.
    """
    from tallynode.client.connection import NoDaemon

    path = Path(file).absolute()
    try:
        reply = invocation.daemon.call(BACKUP, BackupRequest(text(str(path)), journal_only))
    except NoDaemon:
        from tallynode.node.recovery import offline

        with local_failures():
            reply = offline.backup(invocation.directory, path, with_artifacts=not journal_only)
    invocation.answer(reply, _backup_lines)


def _audit_lines(audit: Audit) -> list[str]:
    checked = f"Checked {count(audit.tasks, 'task')} and {count(audit.orders, 'order')}"
    wallet = [
        f"wallet: {balance.comparison or f'{balance.symbol} was not compared: {balance.error}'}"
        for balance in audit.wallet
        if balance.error or (balance.comparison and not balance.shortfall)
    ]
    return [*wallet, *audit.problems, f"{checked}: all is well." if audit.ok else f"{checked}."]


def _verify_stopped_node(invocation: Invocation) -> Audit:
    from tallynode.config.errors import ConfigError
    from tallynode.config.load import load
    from tallynode.node.recovery import offline, wallet_audit

    audit = offline.verify(invocation.directory)
    try:
        config = load(invocation.config_path)
    except ConfigError as error:
        print_note(f"No wallet was compared, because the config cannot be read: {error}")
    else:
        if audit.ok and config.wallet is not None:  # A damaged journal is left untouched.
            wallet_audit.compare_wallet_of_stopped_node(config, audit)
    return audit


@command("verify")
def verify(invocation: Invocation) -> None:
    """Check that the journal is consistent. The daemon may be running or stopped."""
    from tallynode.client.connection import NoDaemon

    try:
        audit = invocation.daemon.call(VERIFY)
    except NoDaemon:
        with local_failures():
            audit = _verify_stopped_node(invocation)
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
