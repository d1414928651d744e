"""The `doctor` command. The checks are ordered so that a cause is listed before its effects."""

from collections.abc import Iterator
from contextlib import suppress

from tallynode.client.connection import NoDaemon
from tallynode.client.failure import Failure
from tallynode.config import layout
from tallynode.config.errors import ConfigError
from tallynode.journal.lock import holder_of
from tallynode.node.cli.commands.doctor import clock, files, links, running, sandbox
from tallynode.node.cli.commands.doctor.result import Finding, ok, problem, warning
from tallynode.node.cli.support.format import count
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.terminal import table
from tallynode.wire.admin.money import WALLET
from tallynode.wire.admin.status import STATUS


def _run_checks(invocation: Invocation) -> Iterator[Finding]:
    from tallynode.node.recovery import offline

    directory, config, status = invocation.directory, None, None
    if not invocation.config_path.exists() and not (directory / layout.IDENTITY_KEY).exists():
        fix = "Name the node with --config DIR, or make one with `tallynode init DIR`."
        yield problem("config", f"there is no node in {directory}", fix)
        return
    yield from files.check_modes(invocation.config_path)
    yield from files.check_disk(directory)
    yield from files.check_journal(directory)
    yield from clock.check_clock(directory / layout.JOURNAL)
    try:
        config = offline.check(invocation.config_path)
    except ConfigError as error:
        fix = "Correct that and run this again: executors and peers were not checked."
        yield problem("config", str(error), fix)
    else:
        sizes = f"{count(len(config.services), 'service')}, {count(len(config.peers), 'peer')}"
        yield ok("config", f"valid: {sizes}")
        yield from files.check_executors(config)
        yield from sandbox.check_sandbox(config)
    try:
        status = invocation.daemon.call(STATUS)
    except NoDaemon:
        if holder := holder_of(directory / f"{layout.JOURNAL}.owner"):
            detail = (
                f"process {holder} holds the journal, but {layout.ADMIN_SOCKET} does not answer"
            )
            yield problem(
                "daemon", detail, "If the daemon is starting, wait. Otherwise restart it."
            )
        else:
            yield warning("daemon", "not running", f"Run:  {invocation.command_line('run')}")
            yield from links.check_port(config.listen) if config else ()
    except Failure as failure:
        fix = "Run this as the node's user. If you did, read the daemon's log and restart it."
        yield problem("daemon", failure.detail.partition("\n")[0], fix)
    else:
        yield from running.check_daemon(invocation, config, status)
        yield from running.check_organisation(invocation, status)
        yield from running.check_services(invocation, status)
        with suppress(Failure):  # Most nodes have no wallet.
            yield from running.check_wallet(invocation.daemon.call(WALLET))
    if config and config.settlement == "x402":
        from tallynode.node.cli.commands.doctor.payments import check_payments

        yield from check_payments(config)
    if config:
        yield from links.check_links(config, status)


def _report_lines(findings: list[Finding]) -> list[str]:
    rows = []
    for finding in findings:
        level: str = "PROBLEM" if finding.level == "problem" else finding.level
        rows.append((level, finding.check, finding.detail))
        if finding.fix:
            rows.append(("", "", finding.fix))
    return table(rows)


@command("doctor")
def doctor(invocation: Invocation) -> None:
    """Check the node and its host, and say what to fix."""
    findings = list(_run_checks(invocation))
    problems = sum(finding.level == "problem" for finding in findings)
    invocation.answer({"ok": not problems, "findings": findings}, lambda _: _report_lines(findings))
    if problems:
        raise Failure("doctor_failed", f"found {count(problems, 'problem')}")
