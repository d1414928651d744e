"""The messages that the A2A gateway has received, each of which stands for one order for ever.

The texts of the messages are in a table of their own, which keeps only the newest. A refused
message costs its sender nothing, so without that limit any client could fill the disk.

Each conversation belongs to one *client*, which is the fingerprint of a gateway's bearer token, and
every query is limited to one client. Format 3 stored no client, so its rows wait for `adopt`.
"""

from sqlite3 import Connection
from typing import Literal

from msgspec import Struct

from tallynode.wire.admin.conversations import KEY_PREFIX
from tallynode.wire.msgpack_codec import dump, load

MAX_TEXT_BYTES = 256 << 20  # The limit for the texts of all messages together.

TABLES = """
CREATE TABLE conversation (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    task TEXT NOT NULL,
    number INTEGER NOT NULL,
    context TEXT NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (task, number)
);
CREATE INDEX conversation_context ON conversation (context, id);
CREATE TABLE conversation_text (
    upto INTEGER PRIMARY KEY,  -- The bytes of this text and of all that came before it.
    key TEXT NOT NULL UNIQUE,
    message TEXT NOT NULL
);
"""

FORMAT_4 = """
ALTER TABLE conversation ADD COLUMN client TEXT NOT NULL DEFAULT '';
CREATE INDEX conversation_client ON conversation (client, id);
"""


class Ending(Struct, frozen=True):
    """Why and when a turn was rejected or cancelled at the gateway."""

    how: Literal["rejected", "cancelled"]
    reason: str
    at: int


class Turn(Struct, frozen=True, kw_only=True):
    """One message in a conversation, which is an A2A task with one order for each message."""

    key: str  # The task id of this turn's order.
    task: str  # The key of the conversation's first turn.
    number: int
    context: str
    digest: str
    skill: str
    provider: int | None  # None means that any provider of the service will do.
    service: str
    structured: bool
    at: int
    ending: Ending | None = None


def _where(db: Connection, condition: str, *values: object) -> list[Turn]:
    rows = db.execute(f"SELECT body FROM conversation c WHERE {condition}", values).fetchall()
    return [load(body, Turn) for (body,) in rows]


def get(db: Connection, client: str, key: str) -> Turn | None:
    return next(iter(_where(db, "+client = ? AND key = ?", client, key)), None)


def is_cancelled(db: Connection, key: str) -> bool:
    """Return whether an order's task id belongs to a turn that its client has cancelled."""
    turns = _where(db, "key = ?", key) if key.startswith(KEY_PREFIX) else []
    return any(turn.ending is not None and turn.ending.how == "cancelled" for turn in turns)


def of_task(db: Connection, client: str, task: str) -> list[Turn]:
    return _where(db, "+client = ? AND task = ? ORDER BY number", client, task)


def message(db: Connection, key: str) -> str | None:
    rows = db.execute("SELECT message FROM conversation_text WHERE key = ?", (key,)).fetchall()
    return str(rows[0][0]) if rows else None


def newest(db: Connection, client: str, context: str | None, limit: int) -> list[Turn]:
    """Return the last turn of each conversation, newest first."""
    last = "NOT EXISTS (SELECT 1 FROM conversation WHERE task = c.task AND number > c.number)"
    if context is None:
        return _where(db, f"client = ? AND {last} ORDER BY id DESC LIMIT ?", client, limit)
    condition = f"+client = ? AND context = ? AND {last} ORDER BY id DESC LIMIT ?"
    return _where(db, condition, client, context, limit)


def adopt(db: Connection, client: str) -> int:
    """Give every turn that has no client to this client, and return the number of those turns."""
    return db.execute("UPDATE conversation SET client = ? WHERE client = ''", (client,)).rowcount


def add(db: Connection, client: str, turn: Turn, text: str) -> None:
    row = turn.key, turn.task, turn.number, turn.context, dump(turn), client
    db.execute("INSERT INTO conversation VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)
    ((before,),) = db.execute("SELECT coalesce(max(upto), 0) FROM conversation_text").fetchall()
    upto = before + len(text.encode()) + 1
    db.execute("INSERT INTO conversation_text VALUES (?, ?, ?)", (upto, turn.key, text))
    db.execute("DELETE FROM conversation_text WHERE upto <= ?", (upto - MAX_TEXT_BYTES,))


def update(db: Connection, turn: Turn) -> None:
    db.execute("UPDATE conversation SET body = ? WHERE key = ?", (dump(turn), turn.key))
