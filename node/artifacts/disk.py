"""The files under a node's `artifacts/`. Every function blocks, so `World.offload` runs them.

Under systemd, tasks run as another user, who may traverse the node's directory. That user cannot
enter `store`, and can traverse `work` but not list it. Each service has a directory in `work`,
which its sandbox lets it read, and one in `results`, in which it may write. In the first, each
running task has a directory with a random name, which holds hard links to that task's inputs. The
task's result file has the same name in the second.
"""

import codecs
import errno
import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from attrs import frozen
from blake3 import blake3

from tallynode.config.layout import RESULTS, STORE, WORK
from tallynode.wire.artifacts import MAX_PROMPT_BYTES

_READ_BYTES = 1 << 20


@frozen
class FileSummary:
    """What was learned by reading a file from start to end."""

    digest: str
    size: int
    is_text: bool  # The file is UTF-8, and short enough to be a prompt.


@frozen
class Workspace:
    """The directory of one task's input files, and the path of its result file."""

    inputs: Path
    result: Path


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def _make(directory: Path, mode: int) -> bool:
    try:
        directory.mkdir(0o700)
    except FileExistsError:
        return False
    directory.chmod(mode)  # Unlike `mkdir`, this is not limited by the umask.
    return True


def make_directories(root: Path) -> None:
    for directory, mode in (
        (root, 0o711),
        (root / STORE, 0o700),
        (root / WORK, 0o711),
        (root / RESULTS, 0o711),
    ):
        if _make(directory, mode):
            _sync(directory.parent.resolve())


def free_bytes(root: Path) -> int:
    return shutil.disk_usage(root if root.exists() else root.parent).free


def write(path: Path, offset: int, data: bytes | bytearray) -> None:
    with _opened(path, os.O_WRONLY | os.O_CREAT) as descriptor:
        done = 0
        while done < len(data):
            done += os.pwrite(descriptor, memoryview(data)[done:], offset + done)


def read(path: Path, offset: int, length: int) -> bytes:
    with _opened(path, os.O_RDONLY) as descriptor:
        data = os.pread(descriptor, length, offset)
    if len(data) != length:
        raise OSError(errno.EIO, "the file is shorter than it was")
    return data


def sync(path: Path) -> None:
    _sync(path)
    _sync(path.parent)


def summarize(path: Path) -> FileSummary:
    hasher, size, is_text = blake3(), 0, True
    decoder = codecs.getincrementaldecoder("utf-8")()
    with _opened(path, os.O_RDONLY) as descriptor:
        while True:
            data = os.read(descriptor, _READ_BYTES)
            hasher.update(data)
            size += len(data)
            if is_text := is_text and size <= MAX_PROMPT_BYTES:
                try:
                    decoder.decode(data, final=not data)
                except UnicodeDecodeError:
                    is_text = False
            if not data:
                return FileSummary(hasher.hexdigest(), size, is_text)


def finish(path: Path) -> FileSummary:
    """Sync the file and read it back. An empty file is created here, since no piece wrote it."""
    with _opened(path, os.O_RDONLY | os.O_CREAT):
        sync(path)
    return summarize(path)


def regular_size(path: Path) -> int | None:
    """Return the size of a regular file. A task may instead have left a link, a pipe or nothing."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def move_in(source: Path, path: Path) -> FileSummary:
    os.rename(source, path)
    return finish(path)


def open_workspace(workspace: Workspace, links: Collection[tuple[Path, Path]]) -> None:
    _make(workspace.inputs.parent, 0o711)
    _make(workspace.result.parent, 0o711)
    _make(workspace.inputs, 0o755)
    for stored, link in links:
        _make(link.parent, 0o755)
        stored.chmod(0o444)
        os.link(stored, link)


def close_workspace(workspace: Workspace) -> None:
    remove(workspace.inputs)
    remove(workspace.result)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(FileNotFoundError):
            path.unlink()


def clean_up(root: Path, known: Collection[str], older_than_ns: int) -> set[str]:
    """Remove what the daemon's last run left behind, and return the names of the store's files.

    A file that is not `known` to the journal may be newer than a restored backup, so such a file
    is removed only once it is older than `older_than_ns`.
    """
    make_directories(root)
    # The services' own directories stay, because the sandboxes of running workers refer to them.
    for path in (*(root / WORK).glob("*/*"), *(root / RESULTS).glob("*/*")):
        remove(path)
    for path in (root / STORE).iterdir():
        if path.name not in known and path.lstat().st_mtime_ns < older_than_ns:
            remove(path)
    return set(os.listdir(root / STORE))
