"""A name for a unix socket that fits sockaddr_un. Both the daemon and the command line use it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Fixed by Linux.
MAX_ADDRESS_BYTES = 107


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """An address to bind or connect to, valid inside the block, however deep `path` lies."""
    if len(os.fsencode(path)) <= MAX_ADDRESS_BYTES:
        yield str(path)
        return
    directory = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)
