"""Addresses a unix socket whose path may be too long for `sockaddr_un`.

The daemon and its clients both use this module.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Fixed by Linux.
MAX_ADDRESS_BYTES = 107


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """Yield an address to bind or connect to. The address is valid only inside the block."""
    if len(os.fsencode(path)) <= MAX_ADDRESS_BYTES:
        yield str(path)
        return
    directory = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)
