"""Reads and replaces the small files of a node's directory, which people also edit by hand."""

import os
import stat
from pathlib import Path

from tallynode.config.errors import ConfigError, describe_not_utf8


def read_text(path: Path, max_bytes: int) -> str:
    """Return a file's text, with no byte order mark and with LF line ends.

    The file may hold a secret, so no error quotes its text.
    """
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a named pipe would wait for ever.
            raise ConfigError(path, None, "is not a regular file")
        if status.st_size > max_bytes:
            raise ConfigError(path, None, f"is larger than the limit of {max_bytes:,} bytes")
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        cause = "does not exist; `tallynode init DIR` makes a new node"
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError as error:
        cause = describe_not_utf8(error)
    raise ConfigError(path, None, cause)


def replace_file(path: Path, data: bytes, *, like: Path | None = None) -> None:
    """Replace a file atomically, and give it the mode and the owner of the file `like`.

    Without `like`, only this user can read the file. If `path` is a symbolic link, the link stays
    and its target is replaced.
    """
    import tempfile  # It is slow to import, and most commands only read files.

    path, status = path.resolve(), like.stat() if like else None
    descriptor, temporary = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            if status is not None:
                os.fchown(descriptor, status.st_uid, status.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Make the creation or the renaming of a file in `directory` durable."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
