"""Market tasks and their threads.

The tables call a market task a `deal`. Every list is read from an index, and is newest first unless
its function says otherwise.
"""

from collections.abc import Iterator
from enum import StrEnum
from sqlite3 import Connection
from typing import Literal

from msgspec import Struct

from tallynode.wire.msgpack_codec import dump, load

TABLES = """
CREATE TABLE deal (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    client TEXT NOT NULL REFERENCES profile,
    provider TEXT NOT NULL REFERENCES profile,
    listing TEXT REFERENCES listing (id),
    phase TEXT NOT NULL,
    waiting_on TEXT,
    review_by INTEGER,
    body BLOB NOT NULL,
    CHECK (client != provider)
);
CREATE INDEX deal_client ON deal (client, number);
CREATE INDEX deal_provider ON deal (provider, number);
CREATE INDEX deal_inbox ON deal (waiting_on, number) WHERE waiting_on IS NOT NULL;
CREATE INDEX deal_review ON deal (review_by) WHERE review_by IS NOT NULL;
CREATE INDEX deal_dispute ON deal (number) WHERE phase = 'disputed';
CREATE INDEX deal_listing ON deal (listing, number) WHERE listing IS NOT NULL;
CREATE UNIQUE INDEX deal_application ON deal (listing, provider)
    WHERE listing IS NOT NULL AND phase = 'submitted';

CREATE TABLE entry (
    deal TEXT NOT NULL REFERENCES deal (id),
    number INTEGER NOT NULL,
    body BLOB NOT NULL,
    artifact BLOB,
    PRIMARY KEY (deal, number)
);

CREATE TABLE held_result (deal TEXT PRIMARY KEY REFERENCES deal (id), data BLOB NOT NULL);
"""

Party = Literal["client", "provider"]

# How far an agent has got with a task:
# - countered: the agent has asked for a higher price.
# - started: the agent's run has been claimed.
# - held: the run has ended while the task was paused, so its result waits in `held_result`.
# - delivered: the result is in the thread.
# - barred: the journal was restored from a backup, so the agent may have run the task already.
AgentState = Literal["countered", "started", "held", "delivered", "barred"]


class MarketPhase(StrEnum):
    """The stage that a market task has reached. node/market/rules.py has the transitions."""

    SUBMITTED = "submitted"
    WORKING = "working"
    PAUSED = "paused"
    DELIVERED = "delivered"
    DISPUTED = "disputed"
    COMPLETED = "completed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"


class MarketTask(Struct, frozen=True, kw_only=True):
    """Work that one profile does for another, and that is paid for when it is accepted."""

    id: str
    client: str
    provider: str
    listing: str | None  # The listing that the provider applied to, or None for a direct hire.
    text: str
    price: str
    phase: MarketPhase
    turn: Party  # The party that may approve the task. For a paused task, the party that paused it.
    countered: bool = False  # One party has changed the price, and the other has yet to agree.
    has_work: bool = False  # The provider has sent an artifact, or has delivered.
    paid: str = "0"  # The amount that the provider received when the task ended.
    version: int = 0  # The number of entries in the task's thread.
    review_by: int | None = None  # The time at which delivered work is accepted automatically.
    waiting_on: str | None = None  # The profile whose inbox shows the task.
    agent: AgentState | None = None
    created_at: int
    updated_at: int


class ThreadEntry(Struct, frozen=True, kw_only=True):
    """One message or action in the thread of a market task."""

    number: int
    at: int
    author: str | None  # None stands for the market's operator, or for an automatic action.
    action: str
    text: str = ""
    price: str | None = None
    artifact_name: str | None = None
    artifact_bytes: int | None = None


# Each task comes with its row number, which is the cursor for the next page.
Page = list[tuple[int, MarketTask]]

_NEWEST = "number < ? ORDER BY number DESC LIMIT ?"


def _rows(db: Connection, condition: str, *values: object) -> Page:
    rows = db.execute(f"SELECT number, body FROM deal WHERE {condition}", values).fetchall()
    return [(number, load(body, MarketTask)) for number, body in rows]


def get(db: Connection, task_id: str) -> MarketTask | None:
    return next((task for _, task in _rows(db, "id = ?", task_id)), None)


def inbox(db: Connection, name: str, before: int, limit: int) -> Page:
    return _rows(db, f"waiting_on = ? AND {_NEWEST}", name, before, limit)


def inbox_oldest_first(db: Connection, name: str, after: int, limit: int) -> Page:
    """Return the tasks in a profile's inbox, oldest first."""
    return _rows(db, "waiting_on = ? AND number > ? ORDER BY number LIMIT ?", name, after, limit)


def disputed(db: Connection, before: int, limit: int) -> Page:
    return _rows(db, f"phase = 'disputed' AND {_NEWEST}", before, limit)


def of_profile(db: Connection, name: str | None, before: int, limit: int) -> Page:
    if name is None:
        return _rows(db, _NEWEST, before, limit)
    both = _rows(db, f"client = ? AND {_NEWEST}", name, before, limit)
    both += _rows(db, f"provider = ? AND {_NEWEST}", name, before, limit)
    return sorted(both, key=lambda row: -row[0])[:limit]


def of_listing(db: Connection, listing: str, provider: str | None, before: int, limit: int) -> Page:
    """Return the applications to a listing: all of them, or only those of one provider."""
    condition = f"listing = ? AND +provider = coalesce(?, provider) AND {_NEWEST}"
    return _rows(db, condition, listing, provider, before, limit)


def applicants(db: Connection, listing: str) -> dict[str, str]:
    """Map each provider whose application is undecided to the id of that application."""
    query = "SELECT provider, id FROM deal WHERE listing = ? AND phase = 'submitted'"
    return dict(db.execute(f"{query} ORDER BY provider", (listing,)).fetchall())


def overdue(db: Connection, now: int, limit: int) -> list[MarketTask]:
    return [task for _, task in _rows(db, "review_by <= ? ORDER BY review_by LIMIT ?", now, limit)]


def everything(db: Connection) -> Iterator[MarketTask]:
    return (load(body, MarketTask) for (body,) in db.execute("SELECT body FROM deal"))


def columns_match(db: Connection, task: MarketTask) -> bool:
    """Return whether the indexed columns and the thread's length agree with the record."""
    query = (
        "SELECT client, provider, listing, phase, waiting_on, review_by,"
        " (SELECT count(*) FROM entry WHERE deal = id) FROM deal WHERE id = ?"
    )
    expected = task.client, task.provider, task.listing, task.phase, task.waiting_on, task.review_by
    return db.execute(query, (task.id,)).fetchall() == [(*expected, task.version)]


def save(
    db: Connection, task: MarketTask, entry: ThreadEntry, artifact: bytes | None = None
) -> None:
    """Add `entry` to the thread, and store the task as it is afterwards. Entry 1 inserts it."""
    changing = task.phase.value, task.waiting_on, task.review_by, dump(task)
    if entry.number == 1:
        fixed = task.id, task.client, task.provider, task.listing
        db.execute("INSERT INTO deal VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", (*fixed, *changing))
    else:
        db.execute(
            "UPDATE deal SET phase = ?, waiting_on = ?, review_by = ?, body = ? WHERE id = ?",
            (*changing, task.id),
        )
    row = task.id, entry.number, dump(entry), artifact
    db.execute("INSERT INTO entry VALUES (?, ?, ?, ?)", row)


def thread(db: Connection, task_id: str, after: int, limit: int) -> list[ThreadEntry]:
    """Return the entries of a task's thread, oldest first."""
    rows = db.execute(
        "SELECT body FROM entry WHERE deal = ? AND number > ? ORDER BY number LIMIT ?",
        (task_id, after, limit),
    ).fetchall()
    return [load(body, ThreadEntry) for (body,) in rows]


def artifact(db: Connection, task_id: str, number: int) -> tuple[ThreadEntry, bytes] | None:
    rows = db.execute(
        "SELECT body, artifact FROM entry WHERE deal = ? AND number = ? AND artifact IS NOT NULL",
        (task_id, number),
    ).fetchall()
    return next(((load(body, ThreadEntry), data) for body, data in rows), None)


def hold_result(db: Connection, task_id: str, data: bytes) -> None:
    db.execute("INSERT INTO held_result VALUES (?, ?)", (task_id, data))


def take_result(db: Connection, task_id: str) -> bytes | None:
    rows = db.execute("SELECT data FROM held_result WHERE deal = ?", (task_id,)).fetchall()
    db.execute("DELETE FROM held_result WHERE deal = ?", (task_id,))
    return rows[0][0] if rows else None
