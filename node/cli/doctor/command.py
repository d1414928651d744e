"""`doctor`: every check, in the order in which one's trouble causes the next one's."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from tallynode.client.failure import Failure
from tallynode.node.cli.format import Record, count
from tallynode.node.cli.invocation import Invocation, command
from tallynode.node.cli.terminal import table

if TYPE_CHECKING:
    from tallynode.node.cli.doctor.result import Finding


def _findings(invocation: Invocation) -> "Iterator[Finding]":
    from importlib.metadata import version

    from tallynode.client.connection import NoDaemon
    from tallynode.config import layout
    from tallynode.config.errors import ConfigError
    from tallynode.journal.lock import holder_of
    from tallynode.node.cli.doctor import clock, files, links, running
    from tallynode.node.cli.doctor.result import ok, problem, warning
    from tallynode.node.recovery import offline

    directory, config, status = invocation.directory, None, None
    if not invocation.config_path.exists() and not (directory / layout.IDENTITY_KEY).exists():
        fix = "Name the node with --config DIR, or make one with `tallynode init DIR`."
        yield problem("config", f"there is no node in {directory}", fix)
        return
    yield from files.modes(invocation.config_path)
    yield from files.disk(directory)
    yield from files.journal(directory)
    yield from clock.clock(directory / layout.JOURNAL)
    try:
        config = offline.check(invocation.config_path)
    except ConfigError as error:
        fix = "Correct that and run this again: executors and peers were not checked."
        yield problem("config", str(error), fix)
    else:
        sizes = f"{count(len(config.services), 'service')}, {count(len(config.peers), 'peer')}"
        yield ok("config", f"valid: {sizes}")
        yield from files.executors(config)
    try:
        status = invocation.daemon.get("/v1/status")
    except NoDaemon:
        if holder := holder_of(directory / f"{layout.JOURNAL}.owner"):
            detail = f"process {holder} holds the journal, but {layout.ADMIN_SOCKET} is dead"
            yield problem("daemon", detail, "If it is starting, wait. Otherwise restart it.")
        else:
            yield warning("daemon", "not running", f"Run:  {invocation.spell('run')}")
            yield from links.port(config.listen) if config else ()
    except Failure as failure:
        fix = "Run this as the node's user. If you are, see the daemon's log, and restart it."
        yield problem("daemon", failure.detail.partition("\n")[0], fix)
    else:
        yield from running.daemon(config, status, version("tallynode"), invocation.spell)
        with suppress(Failure):  # Most nodes have none.
            yield from running.wallet(invocation.daemon.get("/v1/wallet"))
    if config:
        yield from links.links(config, status)


def _report(report: Record) -> list[str]:
    rows = []
    for it in report["findings"]:
        level = "PROBLEM" if it["level"] == "problem" else it["level"]
        rows.append((level, it["check"], it["detail"]))
        if it["fix"]:
            rows.append(("", "", it["fix"]))
    return table(rows)


@command("doctor")
def doctor(invocation: Invocation) -> None:
    """Check the node and its host, and say what to mend."""
    from attrs import asdict

    findings = [asdict(it) for it in _findings(invocation)]
    problems = sum(it["level"] == "problem" for it in findings)
    invocation.answer({"ok": not problems, "findings": findings}, _report)
    if problems:
        raise Failure("doctor_failed", f"found {count(problems, 'problem')}")


COMMANDS = [doctor]
