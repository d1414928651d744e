"""Large files between real daemons."""

import random
import re
from pathlib import Path

from blake3 import blake3

from tests.support.daemon import service

MIB = 1 << 20
# Returns its attachment with the last byte changed, so that the result is a different artifact.
ECHO = ["/bin/sh", "-c", 'echo ran >> marks/ran; head -c -1 "$TALLYNODE_ATTACHMENT_1"; printf !']


def echo_service(price=None):
    return service("echo", price, command=ECHO, max_output_bytes=1 << 30)


def make_file(path, mebibytes, seed=0):
    """Write a file. Returns its reference, and that of the result that `ECHO` gives for it."""
    block, hasher = bytearray(random.Random(seed).randbytes(MIB)), blake3()
    block[-1] = 0
    with open(path, "wb") as file:
        for number in range(mebibytes):
            block[:8] = number.to_bytes(8)
            file.write(block)
            hasher.update(block[:-1] if number == mebibytes - 1 else block)
    return [f"blob:{hasher.copy().update(last).hexdigest()}" for last in (b"\0", b"!")]


def ref_of_file(path):
    return f"blob:{blake3().update_mmap(path).hexdigest()}"


def memory_mib(pid, field):
    """`VmRSS` is the resident size now, and `VmHWM` the highest that it has been."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
