"""Which MCP client has first used each task id. The other clients cannot reach that id's orders."""

from sqlite3 import Connection

FORMAT_4 = """
CREATE TABLE task_claim (task_id TEXT PRIMARY KEY, client TEXT NOT NULL) WITHOUT ROWID;
"""


def client_of(db: Connection, task_id: str) -> str | None:
    rows = db.execute("SELECT client FROM task_claim WHERE task_id = ?", (task_id,)).fetchall()
    return str(rows[0][0]) if rows else None


def claim(db: Connection, task_id: str, client: str) -> None:
    """Give the task id to this client, unless a client has the task id already."""
    db.execute("INSERT OR IGNORE INTO task_claim VALUES (?, ?)", (task_id, client))
