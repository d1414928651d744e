"""Undoes a task's `chmod` of the node's files.

A task that has the daemon's user owns those files. Landlock does not control `chmod`, and seccomp
cannot tell one path from another. The task could not read a key that it opened to others, but other
users could, and a journal with mode 0 would stop the next start.
"""

import logging
import os
import stat
from contextlib import suppress
from pathlib import Path

import trio

from tallynode.config import layout
from tallynode.config.model import Config
from tallynode.config.sandbox import is_node_file, programs_of, secret_files
from tallynode.node.executors.reaper import LIBC, checked

log = logging.getLogger(__name__)

_IN_ATTRIB = 0x4  # Fixed by Linux.
_READ_BYTES = 1 << 16
_PAUSE_SECS = 0.005  # This bounds the work that a task can cause by calling `chmod` in a loop.


class ModeKeeper:
    """Keeps each of the node's files from being opened to others, or closed to its owner.

    Closing a file to other users is left alone, because that is what an operator does.
    """

    def __init__(self) -> None:
        self._modes: dict[Path, int] = {}
        self._inotify: int | None = None
        self._has_watches = trio.Event()

    def watch(self, config: Config) -> None:
        """Note the present modes of the files that `config` uses, if it has a confined service."""
        self.restore()
        self._modes = {}
        if not any(service.sandbox for service in config.services):
            return
        directory = config.directory
        paths = [path for path in directory.iterdir() if is_node_file(path.name, config.path.name)]
        paths += (directory / layout.ARTIFACTS / layout.STORE, *secret_files(config))
        paths += (path for path in programs_of(config) if directory in path.parents)
        for path in (directory, *paths):
            with suppress(OSError):
                self._modes[path] = stat.S_IMODE(path.stat().st_mode)
        try:
            if self._inotify is None:
                self._inotify = checked(LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
                self._has_watches.set()
            for path in self._modes:
                checked(LIBC.inotify_add_watch(self._inotify, os.fsencode(path), _IN_ATTRIB))
        except OSError as error:
            log.warning("cannot watch the modes of the node's files (inotify): %s", error.strerror)

    def restore(self) -> None:
        for path, noted in self._modes.items():
            with suppress(OSError):  # The file may be gone, or belong to another user.
                mode = stat.S_IMODE(path.stat().st_mode)
                if mode != (wanted := mode & noted | noted & stat.S_IRWXU):
                    path.chmod(wanted)
                    log.warning(
                        "%r was given mode %o; it has mode %o again", str(path), mode, wanted
                    )

    async def run(self) -> None:
        """Restore the modes after each change, until cancelled."""
        try:
            await self._has_watches.wait()
            while self._inotify is not None:
                await trio.lowlevel.wait_readable(self._inotify)
                os.read(self._inotify, _READ_BYTES)
                self.restore()
                await trio.sleep(_PAUSE_SECS)
        finally:
            self.close()

    def close(self) -> None:
        """Restore the modes for the last time."""
        self.restore()
        if self._inotify is not None:
            os.close(self._inotify)
