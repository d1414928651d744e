"""Reading a small text file that a person may have saved."""

import stat
from pathlib import Path

from tallynode.config.errors import ConfigError


def read_text(path: Path, max_bytes: int) -> str:
    """The text, with no byte order mark and with plain line ends. Errors never quote it."""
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
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line} is not UTF-8; save the file as UTF-8, not as UTF-16 or ANSI"
    raise ConfigError(path, None, cause)
