"""Detects a journal that has gone back in time.

Every commit raises the number in the table `commit_count`. Once the commit is on disk, the same
number is written to the *high-water mark*, which is a small file beside the journal. A journal
whose number is below the mark has lost commits: it is an earlier copy, or its write-ahead log is
gone. `database.py` makes that comparison when it opens a journal, and refuses such a journal.

The mark is never synced. It is written only after the commit's own sync, so a crash or a power loss
can leave it behind the journal, empty or missing, but never ahead. A good journal therefore always
passes. The mark's name does not begin with the journal's, so that copying `journal.db*` back does
not replace the mark too.
"""

import logging
import os
import sqlite3
import struct
import zlib
from pathlib import Path

from tallynode.journal import wal

log = logging.getLogger(__name__)

# The number is a blob of fixed size, so that it always fills the last bytes of the table's page.
FORMAT_4 = """
CREATE TABLE commit_count (number BLOB NOT NULL CHECK (length(number) = 8));
INSERT INTO commit_count VALUES (zeroblob(8));
"""

# A restore raises the number by this much. That puts the restored journal ahead of the replaced
# journal, even if a power loss has left the mark behind the replaced journal.
RESTORE_STEP = 1 << 32

_NUMBER = struct.Struct(">Q")
_MARK = struct.Struct(">QI")  # The number and its CRC-32.
_ONE_ROW_PAGE = b"\x0d\x00\x00\x00\x01"  # How SQLite begins a table's only page, with one row.


def mark_of(journal: Path) -> Path:
    return journal.with_name(f"high-water.{journal.stem}")


def read_mark(journal: Path) -> int:
    """Return the mark's number, or 0 if the mark is missing or was not completely written."""
    try:
        with mark_of(journal).open("rb") as file:
            number, checksum = _MARK.unpack(file.read(_MARK.size))
    except (FileNotFoundError, struct.error):
        return 0
    return int(number) if checksum == zlib.crc32(_NUMBER.pack(number)) else 0


class MarkWriter:
    """Writes a journal's mark. A failure is only logged, because the commit has succeeded."""

    def __init__(self, journal: Path) -> None:
        self._path = mark_of(journal)
        self._descriptor: int | None = None
        self._has_failed = False

    def write(self, number: int) -> None:
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            os.pwrite(self._descriptor, _MARK.pack(number, zlib.crc32(_NUMBER.pack(number))), 0)
        except OSError as error:
            if not self._has_failed:
                log.warning("cannot write %r: %s", str(self._path), error.strerror)
            self._has_failed = True

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _root_page(db: sqlite3.Connection) -> int | None:
    rows = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'commit_count'").fetchall()
    return rows[0][0] if rows else None


def count(db: sqlite3.Connection) -> int:
    """Return the number of the journal's last commit. A journal in format 3 has the number 0."""
    if _root_page(db) is None:
        return 0
    match db.execute("SELECT number FROM commit_count").fetchall():
        case [(bytes(number),)] if len(number) == _NUMBER.size:
            return int(_NUMBER.unpack(number)[0])
    raise sqlite3.DatabaseError("its table commit_count does not hold one number")


def set_count(db: sqlite3.Connection, number: int) -> None:
    db.execute("UPDATE commit_count SET number = ?", (_NUMBER.pack(number),))


def first_count_in_log(db: sqlite3.Connection, log_path: Path) -> int:
    """Return the number of the first commit in the write-ahead log, or 0 if the log has none."""
    root_page = _root_page(db)
    page = None if root_page is None else wal.first_version_of(log_path, root_page)
    if page is None or not page.startswith(_ONE_ROW_PAGE):
        return 0
    return int(_NUMBER.unpack(page[-_NUMBER.size :])[0])
