"""`tallynode service install`: creating a node's two users, its directory and its systemd units.

Installing again keeps the node, replaces the units, and corrects the owners and modes of its files.
"""

import os
import pwd
import shutil
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

from attrs import frozen

from tallynode.config import layout
from tallynode.config.hosting import STATE, Hosting
from tallynode.node.recovery import offline
from tallynode.node.support.errors import Refused
from tallynode.node.systemd import units
from tallynode.node.systemd.secrets import secret_files

UNITS = "etc/systemd/system"
SYSUSERS = "etc/sysusers.d"
TOOL_TIMEOUT_SECS = 120

# The node's directory has the tasks' group. Tasks may list the directory, and any other user, such
# as one that monitors the node, may only pass through it to reach admin.sock.
NODE_MODE = 0o751
# Tasks may pass through the artifacts directory to reach their attachments. No other user may.
ARTIFACTS_MODE = 0o710
# The daemon may pass through the tasks' home directory, to check a service's `directory`.
TASKS_MODE = 0o711

_ADVICE = f"""Nothing was changed. Install tallynode with the system's Python, readable by all:
sudo /usr/bin/python3 -m venv /opt/tallynode
sudo /opt/tallynode/bin/pip install CHECKOUT_OR_WHEEL
sudo {units.SHIPPED_PROGRAM} service install"""


@frozen
class Installed:
    """Where the node is, whether it was just created, and any warning for the operator."""

    directory: Path
    is_new: bool
    warning: str | None


def install(hosting: Hosting, program: Path, root: Path | None, listen: str) -> Installed:
    """Install the units that run `program`, and create the node if it does not exist.

    With a `root`, only files under that directory change, and the running systemd is not reloaded.
    """
    files = units.unit_files(hosting, program)
    if cause := units.why_unreachable(program):
        cause = f"the service's users could not run this installation: {cause}"
        if root is None:
            raise Refused("bad_installation", f"{cause}\n{_ADVICE}")
    if os.geteuid() != 0:
        raise Refused("not_root", "only root can make users and units; use sudo")
    if shutil.which("systemd-sysusers") is None:
        raise Refused("no_systemd", "there is no systemd-sysusers on the PATH; install systemd")
    base = root or Path("/")
    state = base / STATE.relative_to("/")
    directory = state / hosting.user
    os.umask(0o022)
    if is_new := not any(
        os.path.lexists(directory / name) for name in (layout.CONFIG, layout.JOURNAL)
    ):
        offline.init(directory, listen, None, None)

    users = base / SYSUSERS / f"{hosting.user}.conf"
    _write_atomically(users, units.sysusers_file(hosting))
    _call("systemd-sysusers", *([f"--root={root}"] if root else []), "-", stdin=users.read_text())
    daemon, tasks = _ids(root, hosting.user), _ids(root, hosting.task_user)

    _make_directory(state / hosting.task_user, *tasks, TASKS_MODE)
    for path in secret_files(directory / layout.CONFIG):
        _give_to_daemon(path, *daemon)
    _make_directory(directory, daemon[0], tasks[1], NODE_MODE)
    _make_artifacts(directory / layout.ARTIFACTS, daemon[0], tasks[1])

    for name, text in files.items():
        _write_atomically(base / UNITS / name, text)
    if root is None and os.path.isdir("/run/systemd/system"):
        _call("systemctl", "daemon-reload")
    return Installed(directory, is_new, cause)


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.new")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)


def _call(*argv: str, stdin: str = "") -> None:
    try:
        completed = subprocess.run(
            argv, input=stdin, capture_output=True, text=True, timeout=TOOL_TIMEOUT_SECS
        )
    except subprocess.TimeoutExpired:
        raise Refused("tool_failed", f"{argv[0]} did not finish in {TOOL_TIMEOUT_SECS} s") from None
    if completed.returncode != 0:
        raise Refused("tool_failed", f"{argv[0]} failed\n{completed.stderr}")


def _ids(root: Path | None, user: str) -> tuple[int, int]:
    if root is None:
        entry = pwd.getpwnam(user)
        return entry.pw_uid, entry.pw_gid
    entries = (line.split(":") for line in (root / "etc/passwd").read_text().splitlines())
    fields = next(entry for entry in entries if entry[0] == user)
    return int(fields[2]), int(fields[3])


def _make_directory(path: Path, uid: int, gid: int, mode: int) -> None:
    path.mkdir(parents=True, exist_ok=True)
    os.chown(path, uid, gid)
    path.chmod(mode)


def _make_artifacts(path: Path, uid: int, gid: int) -> None:
    """Create the artifacts directory, and set its owner and mode.

    A symbolic link, such as one to another disk, is left alone. The daemon's user could have made
    the link, to have root give away a directory elsewhere.
    """
    with suppress(FileExistsError):
        path.mkdir()
    with suppress(NotADirectoryError):
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            os.fchown(descriptor, uid, gid)
            os.fchmod(descriptor, ARTIFACTS_MODE)
        finally:
            os.close(descriptor)


def _give_to_daemon(path: Path, uid: int, gid: int) -> None:
    """Make a secret file private to the daemon's user, unless the file is a link.

    The daemon's user could have made a symbolic or hard link, to have root give away another file.
    """
    with suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
                os.chown(f"/proc/self/fd/{descriptor}", uid, gid)
                os.chmod(f"/proc/self/fd/{descriptor}", 0o600)
        finally:
            os.close(descriptor)
