"""Detects damage in SQLite's write-ahead log.

SQLite reads a log up to the first bad checksum and silently drops the rest. That is right when a
power cut has torn the last commit. If the damage is anywhere earlier, the node would forget
launches and payments.
"""

import struct
from pathlib import Path

# These layouts are fixed by SQLite's file format.
_HEADER = struct.Struct(">4I8s2I")  # Magic, version, page size, checkpoint, salt, checksum.
_FRAME = struct.Struct(">2I8s2I")  # Page, size of the database if it commits, salt, checksum.
_BYTE_ORDER = {0x377F0682: "<2I", 0x377F0683: ">2I"}


def _checksum(order: str, data: bytes, a: int, b: int) -> list[int]:
    for x, y in struct.iter_unpack(order, data):
        a = (a + x + b) & 0xFFFFFFFF
        b = (b + y + a) & 0xFFFFFFFF
    return [a, b]


def has_lost_commits(log: Path) -> bool:
    """Return whether SQLite would drop a commit that had been synced.

    A commit was certainly synced if a valid frame follows it, because the writer syncs each commit
    before it begins the next.
    """
    if not log.is_file() or log.stat().st_size <= _HEADER.size:
        return False
    with log.open("rb") as file:
        header = file.read(_HEADER.size)
        magic, _, page_size, _, salt, *running = _HEADER.unpack(header)
        order = _BYTE_ORDER.get(magic)
        if order is None or _checksum(order, header[:-8], 0, 0) != running:
            return True
        broken = after_commit = False
        while len(frame := file.read(_FRAME.size + page_size)) == _FRAME.size + page_size:
            _, commits, frame_salt, *stored = _FRAME.unpack_from(frame)
            follows = frame_salt == salt and stored == _checksum(
                order, frame[:8] + frame[_FRAME.size :], *running
            )
            if broken and after_commit and follows:
                return True
            broken |= not follows
            after_commit, running = commits != 0, stored
    return False
