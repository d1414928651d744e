"""Checks the node's directory: its permissions, its disk, its journal and its programs."""

import os
import shlex
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from tallynode.config import layout
from tallynode.config.model import Config
from tallynode.journal.database import log_of
from tallynode.journal.errors import JournalUnusable
from tallynode.journal.lock import refuse_network_file_system
from tallynode.node.cli.commands.doctor.result import Finding, ok, problem, warning

TOO_LITTLE_BYTES = 16 << 20
LITTLE_BYTES = 1 << 30


def _chmod(change: str, path: Path) -> str:
    return f"Run:  chmod {change} {shlex.quote(str(path))}"


def _mode(path: Path) -> int:
    """Return a file's permission bits, or 0 for a missing file, which another check reports."""
    return stat.S_IMODE(path.stat().st_mode) if os.path.exists(path) else 0


def check_modes(config_path: Path) -> Iterator[Finding]:
    directory = config_path.parent
    journal = directory / layout.JOURNAL
    mesh_files = (layout.MESH_KEY, layout.ROTATED_MESH_KEY, layout.ROSTER)
    secrets = (*sorted(directory.glob("*.key")), *(directory / name for name in mesh_files))
    found = [
        problem("modes", f"{path.name} is open to others (mode {mode:04o})", _chmod("600", path))
        for path in (*secrets, journal, log_of(journal))
        if (mode := _mode(path)) & 0o077
    ]
    for path, harm in ((directory, "replace the keys"), (config_path, "run programs as the node")):
        if _mode(path) & stat.S_IWOTH:
            detail = f"anybody can write to {path}, and so {harm}"
            found.append(problem("modes", detail, _chmod("go-w", path)))
    if (mode := _mode(store := directory / layout.ARTIFACTS / layout.STORE)) & 0o077:
        detail = f"buyers' attachments are open to others (mode {mode:04o})"
        found.append(problem("modes", detail, _chmod("700", store)))
    if _mode(directory) & (stat.S_IWGRP | stat.S_IWOTH) == stat.S_IWGRP:
        detail = f"the group of {directory} can write to it, and so replace the keys"
        found.append(warning("modes", detail, _chmod("g-w", directory)))
    yield from found or [ok("modes", "only their owner can read the keys and the journal")]


def check_disk(directory: Path) -> Iterator[Finding]:
    journal = directory / layout.JOURNAL
    try:
        refuse_network_file_system(journal)
    except JournalUnusable as error:
        detail, _, fix = str(error).partition("\n")
        yield problem("disk", detail, fix)
        return
    space = os.statvfs(journal if journal.exists() else directory)
    free = space.f_bavail * space.f_frsize
    left = f"{free >> 30} GiB free" if free >= 10 << 30 else f"{free >> 20} MiB free"
    fix = "Free some space. A node that cannot write its journal sells and buys nothing."
    if free < TOO_LITTLE_BYTES:
        yield problem("disk", f"only {left}", fix)
    elif free < LITTLE_BYTES:
        yield warning("disk", f"only {left}", fix)
    else:
        yield ok("disk", f"local, with {left}")


def check_journal(directory: Path) -> Iterator[Finding]:
    path = directory / layout.JOURNAL
    if not path.is_file() or not (size := path.stat().st_size):
        fix = "Put the file back, or use `tallynode restore`. A new journal forgets all payments."
        yield problem("journal", f"{path} is missing or empty", fix)
    elif path.stat().st_uid != (owner := directory.stat().st_uid) and owner != 0:
        fix = f"Run:  chown {owner} {shlex.quote(str(path))}*"
        yield problem("journal", f"{path.name} does not belong to its directory's owner", fix)
    elif not (os.access(path, os.R_OK | os.W_OK) and os.access(directory, os.W_OK)):
        fix = "Run this as the node's user. If you did, make both writable, and check the mount."
        yield problem("journal", f"this user cannot write {path} or its directory", fix)
    else:
        yield ok("journal", f"present, {size >> 10:,} KiB; `tallynode verify` audits its contents")


def check_executors(config: Config) -> Iterator[Finding]:
    """Check who can change the programs. Loading the config has checked that each one can start."""
    argvs = [config.on_unresolved]
    for service in config.services:
        argvs += [service.argv, service.preflight]
    names = sorted({argv[0] for argv in argvs if argv})
    found = []
    for name in names:
        path = config.directory / (name if "/" in name else shutil.which(name) or name)
        if _mode(path) & stat.S_IWOTH:
            detail = f"anybody can rewrite {path}, which the node runs"
            found.append(problem("executors", detail, _chmod("go-w", path)))
    if names:
        yield from found or [ok("executors", "every program is present and executable")]
