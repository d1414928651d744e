"""Ties the files of the artifact store to the thread entries that carry them.

The artifact store does not evict a file before its `kept_until`, which is `NEVER` until the file's
task has ended.
"""

from sqlite3 import Connection

from tallynode.journal import artifacts
from tallynode.journal.artifacts import Artifact
from tallynode.journal.values import NEVER

FORMAT_4 = """
CREATE TABLE deal_file (
    deal TEXT NOT NULL REFERENCES deal (id),
    entry INTEGER NOT NULL,
    file TEXT NOT NULL,
    kept_until INTEGER NOT NULL,
    PRIMARY KEY (deal, entry)
) WITHOUT ROWID;
CREATE INDEX deal_file_kept ON deal_file (file, kept_until);
"""

HELD_RESULT = 0  # The entry number for an agent's result that waits for the end of a pause.


def add(db: Connection, task_id: str, entry: int, artifact: Artifact) -> None:
    db.execute("INSERT INTO deal_file VALUES (?, ?, ?, ?)", (task_id, entry, artifact.file, NEVER))


def get(db: Connection, task_id: str, entry: int) -> Artifact | None:
    """Return the file of a thread entry, unless the artifact store has removed that file."""
    query = "SELECT file FROM deal_file WHERE deal = ? AND entry = ?"
    rows = db.execute(query, (task_id, entry)).fetchall()
    return artifacts.whole_named(db, rows[0][0]) if rows else None


def remove(db: Connection, task_id: str, entry: int) -> None:
    db.execute("DELETE FROM deal_file WHERE deal = ? AND entry = ?", (task_id, entry))


def keep_until(db: Connection, task_id: str, until: int) -> None:
    db.execute("UPDATE deal_file SET kept_until = ? WHERE deal = ?", (until, task_id))
