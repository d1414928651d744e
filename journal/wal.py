"""Reads SQLite's write-ahead log, to detect damage that SQLite itself accepts.

SQLite reads a log up to the first bad checksum and silently drops the rest. That is right when a
power cut has torn the last commit. If the damage is anywhere earlier, the node would forget
launches and payments.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

from attrs import frozen

from tallynode.wire.errors import Malformed

# These layouts are fixed by SQLite's file format.
_HEADER = struct.Struct(">4I8s2I")  # Magic, version, page size, checkpoint, salt, checksum.
_FRAME = struct.Struct(">2I8s2I")  # Page, size of the database if it commits, salt, checksum.
_BYTE_ORDER = {0x377F0682: "<2I", 0x377F0683: ">2I"}


@frozen
class _Frame:
    """One version of one page of the database."""

    page_number: int
    page: bytes
    ends_commit: bool
    follows: bool  # The frame's checksum continues that of the frame before it.


def _checksum(order: str, data: bytes, a: int, b: int) -> list[int]:
    for x, y in struct.iter_unpack(order, data):
        a = (a + x + b) & 0xFFFFFFFF
        b = (b + y + a) & 0xFFFFFFFF
    return [a, b]


def has_frames(log: Path) -> bool:
    return log.is_file() and log.stat().st_size > _HEADER.size


def _frames(log: Path) -> Iterator[_Frame]:
    """Yield every frame, valid or not. Raises Malformed if the log's header is damaged."""
    if not has_frames(log):
        return
    with log.open("rb") as file:
        header = file.read(_HEADER.size)
        magic, _, page_size, _, salt, *running = _HEADER.unpack(header)
        order = _BYTE_ORDER.get(magic)
        if order is None or _checksum(order, header[:-8], 0, 0) != running:
            raise Malformed("the log's header is damaged")
        while len(frame := file.read(_FRAME.size + page_size)) == _FRAME.size + page_size:
            number, commits, frame_salt, *stored = _FRAME.unpack_from(frame)
            page = frame[_FRAME.size :]
            follows = frame_salt == salt and stored == _checksum(order, frame[:8] + page, *running)
            yield _Frame(number, page, commits != 0, follows)
            running = stored


def has_lost_commits(log: Path) -> bool:
    """Return whether SQLite would drop a commit that had been synced.

    A commit was certainly synced if a valid frame follows it, because the writer syncs each commit
    before it begins the next.
    """
    broken = after_commit = False
    try:
        for frame in _frames(log):
            if broken and after_commit and frame.follows:
                return True
            broken |= not frame.follows
            after_commit = frame.ends_commit
    except Malformed:
        return True
    return False


def first_version_of(log: Path, page_number: int) -> bytes | None:
    """Return the oldest version of a page that the valid part of the log holds, if there is one."""
    for frame in _frames(log):
        if not frame.follows:
            break
        if frame.page_number == page_number:
            return frame.page
    return None
