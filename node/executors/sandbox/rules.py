"""Decides which paths a service's programs may read, and which they may write.

Landlock cannot allow a directory and deny one file in that directory. So every directory on the
way to a denied path is *split*: each of its other entries gets a rule, and the directory gets
none. An entry that appears in a split directory later is therefore denied, until the rules are
made again.
"""

import glob
import logging
import os
import stat
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

import tallynode
from tallynode.config import layout
from tallynode.config.sandbox import is_node_file
from tallynode.journal.backup import is_backup
from tallynode.node.executors.launcher import Sandbox
from tallynode.node.executors.sandbox import landlock
from tallynode.node.executors.sandbox.directories import is_temporary_root, task_directories

log = logging.getLogger(__name__)

MAX_ENTRIES = 10_000  # In one split directory.
# The search for backups and copies of keys in the subdirectories of the node's directory.
MAX_SEARCH_DEPTH = 2
MAX_SEARCHED_ENTRIES = 2_000
# A file's times come from a clock that ticks at least this often.
_CLOCK_TICK_NS = 10_000_000

# Other devices are denied, because root can read any file through the device of its disk.
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "shm")
_GPU_DEVICES = ("nvidia*", "nvhost*", "nvgpu", "nvmap", "dri", "kfd", "dxg", "accel*", "infiniband")
# The sockets through which libraries resolve names, write to the system's log and reach a GPU.
# Other sockets, such as those of Docker and D-Bus, can start programs outside the sandbox.
_SOCKETS = (
    *("/run/nscd", "/run/avahi-daemon", "/run/systemd/resolve", "/run/systemd/userdb"),
    *("/var/lib/sss/pipes/nss", "/dev/log", "/run/nvidia-persistenced", "/tmp/nvidia-mps"),
)
_SEARCHED_NAMES = (
    *(layout.CONFIG, layout.IDENTITY_KEY, layout.MESH_KEY, layout.ROTATED_MESH_KEY, layout.ROSTER),
    *(layout.GATEWAY_KEY, f"{layout.JOURNAL}-wal", "wallet.key"),
)
# The names that editors and people give to a copy of a file, beside that file.
_COPY_NAMES = ("{}~", ".{}.swp", "#{}#", "{}.save", "{}.bak", "{}.old", "{}.orig")


def has_nvidia_gpu() -> bool:
    return os.path.exists("/dev/nvidiactl")


def may_write_proc() -> bool:
    """Whether tasks can safely write under /proc, where CUDA must write to name its threads.

    Even without capabilities, root can change the kernel's settings there, unless they are mounted
    read-only, as they are in a container.
    """
    return not os.access("/proc/sys/kernel/core_pattern", os.W_OK)


@cache
def _installation() -> frozenset[str]:
    """Return the paths from which this process loads its code."""
    package = Path(tallynode.__file__).parent
    paths: list[str | Path] = [package.parent, package, *package.iterdir(), sys.executable]
    paths += map(sysconfig.get_path, ("stdlib", "purelib", "platlib", "scripts"))
    if sys.prefix != sys.base_prefix:
        paths.append(sys.prefix)
    return _real(path for path in paths if os.path.exists(path))


def _real(paths: Iterable[str | Path]) -> frozenset[str]:
    return frozenset(map(os.path.realpath, paths))


def _parents(paths: Iterable[str]) -> set[str]:
    return {str(parent) for path in paths for parent in Path(path).parents}


def _with_copies(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        directory, name = os.path.split(path)
        yield path
        yield from (os.path.join(directory, form.format(name)) for form in _COPY_NAMES)


def _is_within_reach(path: str) -> bool:
    """Whether file permissions alone would let a task of this user get at the path."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    is_own = status.st_uid == os.geteuid()
    return is_own or stat.S_ISDIR(status.st_mode) or os.access(path, os.R_OK)


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _changed_at(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None


class Rules:
    """The rules of one service, for the files that exist at this moment."""

    def __init__(self, sandbox: Sandbox, home: Path, temporary: Path) -> None:
        self._sandbox = sandbox
        self._node = os.path.realpath(sandbox.node_directory)
        self._made_at = time.time_ns()
        self._listings: dict[str, list[os.DirEntry[str]]] = {}
        self._listed_at: dict[str, int | None] = {}
        self._roots: dict[str, tuple[int, int] | None] = {}
        self._writable = _real(sandbox.writable)
        # Neither these paths nor anything below them may be read.
        self._hidden = set(_real((home.parent, temporary.parent, *self._node_files())))
        named = _with_copies(sandbox.hidden)
        self._hidden |= _real(path for path in named if _is_within_reach(path))
        # `tallynode try` runs beside the daemon, and each has temporary directories of its own.
        neighbours = self._list(os.path.realpath(temporary.parent.parent))
        self._hidden.update(entry.path for entry in neighbours if is_temporary_root(entry.name))
        self._hidden_files = set(map(_identity, self._hidden))
        self._hidden.update(list(self._find_copies()))
        self._own = home, temporary

    def __iter__(self) -> Iterator[tuple[str, int]]:
        """Yield each path that gets a rule, with the rights that the rule allows."""
        attachments, results = task_directories(self._sandbox)
        # Python lists a script's directory to import the modules beside the script. The right to
        # list a directory always extends to its subdirectories.
        yield "/", landlock.LIST
        yield from self._allow(["/", attachments], landlock.READ, {"/dev"})
        protected = _installation() | _real(self._sandbox.protected)
        writable = [
            path
            for path in self._writable - {self._node}
            if (protected | self._hidden).isdisjoint({path, *_parents([path])})
        ]
        devices = [f"/dev/{name}" for name in _DEVICES]
        devices += (path for pattern in _GPU_DEVICES for path in glob.glob(f"/dev/{pattern}"))
        roots: list[str | Path] = [*writable, *self._own, results, *devices]
        yield from self._allow(roots, landlock.WRITE, {"/dev", *protected})
        yield from ((path, landlock.CONNECT) for path in _real(_SOCKETS))
        if has_nvidia_gpu() and may_write_proc():
            yield "/proc", landlock.WRITE_FILE | landlock.TRUNCATE

    def are_current(self) -> bool:
        """Whether making the rules again would give the same rules."""
        # A second change within one tick of the clock would leave a directory's time as it was.
        recent = range(self._made_at - _CLOCK_TICK_NS, self._made_at + _CLOCK_TICK_NS)
        return all(
            _changed_at(path) == changed_at and (changed_at or 0) not in recent
            for path, changed_at in self._listed_at.items()
        ) and all(_identity(path) == identity for path, identity in self._roots.items())

    def _allow(
        self, roots: Iterable[str | Path], rights: int, denied: set[str]
    ) -> Iterator[tuple[str, int]]:
        """Allow everything at and below the roots, except for what is hidden or `denied`."""
        denied = denied | self._hidden
        if rights == landlock.WRITE:
            denied.add(self._node)
        split = _parents(denied) | {self._node}
        pending = list(_real(roots))
        self._roots.update((root, _identity(root)) for root in pending)
        while pending:
            if (path := pending.pop()) not in split:
                yield path, rights
                continue
            # A directory that this user cannot list may still be passed through.
            known = {each for each in split if os.path.dirname(each) == path and each != path}
            listed = {entry.path for entry in self._list(path) if not self._is_link(entry)}
            pending += (known | listed) - denied

    def _is_link(self, entry: os.DirEntry[str]) -> bool:
        """Whether the entry is a symbolic link, or a hard link to a hidden file."""
        try:
            status = entry.stat(follow_symlinks=False)
        except OSError:
            return True
        return entry.is_symlink() or (status.st_dev, status.st_ino) in self._hidden_files

    def _list(self, directory: str) -> list[os.DirEntry[str]]:
        """List a directory only once, so that no entry gets a rule without being examined."""
        if directory not in self._listings:
            self._listed_at[directory] = _changed_at(directory)
            found = self._listings[directory] = []
            with suppress(PermissionError, FileNotFoundError), os.scandir(directory) as entries:
                found += islice(entries, MAX_ENTRIES)
        return self._listings[directory]

    def _node_files(self) -> Iterator[str]:
        entries = self._list(self._node)
        if len(entries) == MAX_ENTRIES:
            log.warning("tasks can read only %d of the entries of %s", MAX_ENTRIES, self._node)
        for entry in entries:
            if is_node_file(entry.name, self._sandbox.config_name):
                yield entry.path
        # If the journal is a symbolic link, SQLite keeps the write-ahead log beside its target.
        yield os.path.realpath(os.path.join(self._node, layout.JOURNAL)) + "-wal"

    def _find_copies(self) -> Iterator[str]:
        """Find the backups, and the copies of the node's keys, in the node's directory."""
        pending, room = deque([(self._node, 0)]), MAX_SEARCHED_ENTRIES
        while pending and room > 0:
            directory, depth = pending.popleft()
            entries = self._list(directory)
            if depth == 1 and not entries:
                yield directory  # The directory may have been made for backups.
            for entry in entries[:room] if depth else entries:
                # The journal must not be opened here. Closing it would release SQLite's locks.
                if entry.path in self._hidden or self._is_link(entry):
                    continue
                if entry.is_dir():
                    if depth < MAX_SEARCH_DEPTH and self._is_searched(entry.path):
                        pending.append((entry.path, depth + 1))
                elif entry.name in _SEARCHED_NAMES or (entry.is_file() and is_backup(entry.path)):
                    yield entry.path
            room -= len(entries) if depth else 0

    def _is_searched(self, directory: str) -> bool:
        is_environment = os.path.exists(os.path.join(directory, "pyvenv.cfg"))
        return not is_environment and directory not in self._writable
