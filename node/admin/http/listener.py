"""Creates the admin socket's file, and removes the file on exit.

The file is private from the start, and is never taken over from a daemon that is still listening.
"""

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tallynode.client.address import socket_address

SOCKET_MODE = 0o600
SHARED_MODE = 0o660
BACKLOG = 512


class AdminSocketError(Exception):
    """The daemon cannot listen on its admin socket."""


def _is_live(address: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(address)
        except ConnectionRefusedError:
            return False
        except BlockingIOError:
            pass  # The socket's backlog is full, so some process is listening.
    return True


def _remove_stale(path: Path, address: str) -> None:
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(mode):
        raise AdminSocketError(
            f"cannot listen on {path}: something that is not a socket has that name\n"
            "That file was left alone. Move it away and start again."
        )
    if _is_live(address):
        raise AdminSocketError(
            f"cannot listen on {path}: another process is listening there\n"
            "Nothing was changed. For a second node, use a config file in another directory."
        )
    path.unlink()


def _remove_own(path: Path, own: os.stat_result) -> None:
    # If this fails, the next start finds a stale socket and replaces it.
    with suppress(OSError):
        if os.path.samestat(path.lstat(), own):
            path.unlink()


class GroupRefused(AdminSocketError):
    """The daemon has no permission to give its socket to `read_group`."""


def _share(path: Path, group: int) -> None:
    try:
        os.chown(path, -1, group, follow_symlinks=False)
    except OSError as error:
        raise GroupRefused(
            f"cannot give {path.name} to group {group}: {error.strerror}; the daemon's user "
            "must be a member of that group (under systemd, SupplementaryGroups=)"
        ) from None
    path.chmod(SHARED_MODE)  # This follows the chown, so that no other group can ever connect.


@contextmanager
def listening(path: Path, read_group: int | None) -> Iterator[socket.socket]:
    """Listen on `path`. The caller holds the journal's lock, so no other daemon races for it."""
    with ExitStack() as stack:
        try:
            sock = stack.enter_context(socket.socket(socket.AF_UNIX))
            # Linux gives the file the mode that the socket had before bind.
            os.fchmod(sock.fileno(), SOCKET_MODE)
            with socket_address(path) as address:
                _remove_stale(path, address)
                sock.bind(address)
            stack.callback(_remove_own, path, path.lstat())
            if read_group is not None:
                _share(path, read_group)
            sock.listen(BACKLOG)
        except OSError as error:
            raise AdminSocketError(f"cannot listen on {path}: {error.strerror or error}") from None
        yield sock
