"""The directories of one service: its home, its temporary files and its tasks' files."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from tallynode.config import layout
from tallynode.config.files import sync_directory
from tallynode.node.executors.launcher import Sandbox

# /var/tmp is on disk, whereas /tmp is often in memory.
_TEMPORARY_FILES = "/var/tmp"


def task_directories(sandbox: Sandbox) -> tuple[Path, Path]:
    """Return the directories of the service's attachments and of its result files."""
    artifacts = Path(sandbox.node_directory, layout.ARTIFACTS)
    return artifacts / layout.WORK / sandbox.name, artifacts / layout.RESULTS / sandbox.name


def make_task_directories(sandbox: Sandbox) -> None:
    """Make the directories before a worker starts, because a rule needs an existing directory.

    A failure is reported later, by the task that needs the directory.
    """
    for directory in task_directories(sandbox):
        for path in (directory.parent.parent, directory.parent, directory):
            with suppress(OSError):
                path.mkdir(0o700)
                path.chmod(0o711)  # Under systemd, the tasks' user passes through.
                sync_directory(path.parent)


def is_temporary_root(name: str) -> bool:
    """Whether `ServiceDirectories` gives such a name to the parent of its temporary directories."""
    return re.fullmatch("tallynode-[0-9a-f]+-[0-9a-z_]{8}", name) is not None


def temporary_files() -> str:
    """Return the host's directory for temporary files. The runner's unit has a private one."""
    if "TMPDIR" not in os.environ and os.access(_TEMPORARY_FILES, os.W_OK):
        return _TEMPORARY_FILES
    return tempfile.gettempdir()


class ServiceDirectories:
    """Makes each service's home, which stays, and its temporary directory, which `close` removes.

    The temporary directories are outside the node's directory and have short names, because
    programs put unix sockets there, and the path of a socket has at most 107 bytes.
    """

    def __init__(self, homes: Path, node_label: str) -> None:
        self.homes = homes
        self._prefix = f"tallynode-{node_label}-"
        self._root: Path | None = None
        self._numbers: dict[str, int] = {}

    def home(self, sandbox: Sandbox) -> Path:
        self.homes.mkdir(0o700, exist_ok=True)
        (home := self.homes / sandbox.name).mkdir(0o700, exist_ok=True)
        return home

    def temporary(self, sandbox: Sandbox) -> Path:
        # The host may remove old temporary files while the daemon runs.
        if self._root is None or not self._root.exists():
            self._root = Path(tempfile.mkdtemp(prefix=self._prefix, dir=temporary_files()))
        number = self._numbers.setdefault(sandbox.name, len(self._numbers))
        (directory := self._root / str(number)).mkdir(0o700, exist_ok=True)
        return directory

    def remove_leftovers(self) -> None:
        """Remove the temporary directories of this node's daemons that were killed."""
        for path in Path(temporary_files()).glob(f"{self._prefix}*"):
            with suppress(FileNotFoundError):
                if path.lstat().st_uid == os.geteuid():
                    shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        if self._root is not None:
            shutil.rmtree(self._root, ignore_errors=True)
