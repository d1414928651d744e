"""The contents of artifacts inside a backup. Only a backup has this table, and never a journal."""

from collections.abc import Iterable, Iterator
from sqlite3 import Connection

TABLE = "backup_file"

_CREATE = f"""
CREATE TABLE IF NOT EXISTS {TABLE} (
    file TEXT NOT NULL,
    piece INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (file, piece)
)"""


def are_in(db: Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (TABLE,)).fetchall())


def add(db: Connection, file: str, pieces: Iterable[bytes]) -> None:
    """Store a file. An empty file must be given as one empty piece."""
    db.execute(_CREATE)
    rows = ((file, number, data) for number, data in enumerate(pieces))
    db.executemany(f"INSERT INTO {TABLE} VALUES (?, ?, ?)", rows)


def remove(db: Connection, file: str) -> None:
    db.execute(f"DELETE FROM {TABLE} WHERE file = ?", (file,))


def names(db: Connection) -> set[str]:
    query = f"SELECT file FROM {TABLE} WHERE piece = 0"
    return {file for (file,) in db.execute(query)} if are_in(db) else set()


def pieces(db: Connection, file: str) -> Iterator[bytes]:
    query = f"SELECT CAST(data AS BLOB) FROM {TABLE} WHERE file = ? ORDER BY piece"
    return (data for (data,) in db.execute(query, (file,)))
