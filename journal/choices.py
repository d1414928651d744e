"""SQL for `buy any`: the provider chosen for a task id, and those whose orders were given up."""

from sqlite3 import Connection

from tallynode.journal.orders import Key
from tallynode.journal.values import node_bytes

TABLES = """
CREATE TABLE choice (
    task_id TEXT NOT NULL,
    provider BLOB NOT NULL,
    abandoned INTEGER NOT NULL,
    taken INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (task_id, provider)
) WITHOUT ROWID;
CREATE UNIQUE INDEX choice_is_single ON choice (task_id) WHERE NOT abandoned;
"""


def chosen(db: Connection, task_id: str) -> int | None:
    query = "SELECT provider FROM choice WHERE task_id = ? AND NOT abandoned"
    rows = db.execute(query, (task_id,)).fetchall()
    return int.from_bytes(rows[0][0], "big") if rows else None


def choose(db: Connection, key: Key) -> None:
    db.execute("INSERT INTO choice VALUES (?, ?, 0, 0)", (key[1], node_bytes(key[0])))


def forget(db: Connection, task_id: str) -> None:
    """Remove a choice that led to no order."""
    db.execute("DELETE FROM choice WHERE task_id = ? AND NOT abandoned", (task_id,))


def abandon(db: Connection, task_id: str) -> None:
    db.execute("UPDATE choice SET abandoned = 1 WHERE task_id = ?", (task_id,))


def mark_taken(db: Connection, task_id: str) -> None:
    """Record that the chosen provider ran or was paid for a task for which we have no order."""
    db.execute("UPDATE choice SET taken = 1 WHERE task_id = ? AND NOT abandoned", (task_id,))


def is_taken(db: Connection, task_id: str) -> bool:
    query = "SELECT 1 FROM choice WHERE task_id = ? AND taken"
    return bool(db.execute(query, (task_id,)).fetchall())


def ordered_from(db: Connection, task_id: str) -> list[int]:
    """Return the providers that have an order with this task id.

    The only index starts with the provider, so the query steps through the distinct providers and
    looks the task id up under each. That avoids a scan of every order.
    """
    query = """
    WITH RECURSIVE seller (id) AS (
        SELECT min(provider) FROM purchase UNION ALL
        SELECT (SELECT min(provider) FROM purchase WHERE provider > seller.id)
        FROM seller WHERE seller.id IS NOT NULL
    ) SELECT provider FROM seller CROSS JOIN purchase ON provider = seller.id AND task_id = ?"""
    return [int.from_bytes(provider, "big") for (provider,) in db.execute(query, (task_id,))]


def is_abandoned(db: Connection, key: Key) -> bool:
    query = "SELECT 1 FROM choice WHERE task_id = ? AND provider = ? AND abandoned"
    return bool(db.execute(query, (key[1], node_bytes(key[0]))).fetchall())


def all_abandoned(db: Connection) -> list[Key]:
    rows = db.execute("SELECT provider, task_id FROM choice WHERE abandoned")
    return [(int.from_bytes(provider, "big"), task_id) for provider, task_id in rows]
