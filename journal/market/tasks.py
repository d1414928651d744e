"""Market tasks and their threads.

The tables call a market task a `deal`. Every list is read from an index, and has the task that
changed last at its top unless its function says otherwise.
"""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from sqlite3 import Connection
from typing import Literal

from msgspec import Struct

from tallynode.journal.values import NEVER, Owner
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

_PRICE_DIGITS = 39  # A price is padded to this length, so that prices compare as text.

# `changed` counts the changes to all tasks, and so orders the tasks by their last change. In format
# 3 a paused task always waited for its client, and no record said that a ruling had ended a task.
FORMAT_4 = f"""
ALTER TABLE deal ADD COLUMN changed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE deal ADD COLUMN price TEXT;
ALTER TABLE deal ADD COLUMN due_at INTEGER;
ALTER TABLE deal ADD COLUMN client_unread INTEGER NOT NULL DEFAULT 0;
ALTER TABLE deal ADD COLUMN provider_unread INTEGER NOT NULL DEFAULT 0;

CREATE TEMP TABLE deal_order (changed INTEGER PRIMARY KEY, number INTEGER UNIQUE);
INSERT INTO deal_order (number)
    SELECT number FROM deal ORDER BY record_field(body, 'updated_at'), number;
UPDATE deal SET changed = (SELECT changed FROM deal_order WHERE number = deal.number),
    price = substr('{"0" * _PRICE_DIGITS}' || record_field(body, 'price'), -{_PRICE_DIGITS});
DROP TABLE deal_order;
UPDATE deal SET waiting_on = provider, body = with_field(body, 'waiting_on', provider)
    WHERE phase = 'paused' AND record_field(body, 'turn') = 'provider';
UPDATE deal SET body = with_flag(body, 'ruled') WHERE 'rule' = (
    SELECT record_field(e.body, 'action') FROM entry e WHERE e.deal = deal.id
    ORDER BY e.number DESC LIMIT 1);

DROP INDEX deal_client;
DROP INDEX deal_provider;
DROP INDEX deal_dispute;
CREATE UNIQUE INDEX deal_changed ON deal (changed);
CREATE INDEX deal_client ON deal (client, changed);
CREATE INDEX deal_provider ON deal (provider, changed);
CREATE INDEX deal_dispute ON deal (changed) WHERE phase = 'disputed';
CREATE INDEX deal_waiting ON deal (waiting_on, changed) WHERE waiting_on IS NOT NULL;
CREATE INDEX deal_client_unread ON deal (client, changed) WHERE client_unread;
CREATE INDEX deal_provider_unread ON deal (provider, changed) WHERE provider_unread;
CREATE INDEX deal_offered ON deal (client, price, changed) WHERE phase = 'submitted';
CREATE INDEX deal_due ON deal (due_at) WHERE due_at IS NOT NULL;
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
    work_secs: int | None = None  # The time allowed for the work. A task from format 3 has none.
    deadline_countered: bool = False  # As `countered`, for `work_secs`.
    due_at: int | None = None  # The work deadline, while its clock runs and no work has been sent.
    time_left: int | None = None  # What remains of `work_secs` during a pause, in nanoseconds.
    overdue: bool = False  # The work deadline has passed, and no work has been sent.
    disputed: bool = False  # The task has been in dispute. Format 3 did not record this.
    ruled: bool = False  # The operator's ruling has ended the task.
    rating: int | None = None
    client_unread: int = 0  # The client has not seen this many entries at the end of the thread.
    provider_unread: int = 0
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
    artifact_ref: str | None = None  # Set if the file is in the artifact store, and not in the row.
    work_secs: int | None = None
    rating: int | None = None


# Each task comes with the number by which its list is sorted, which is the next page's cursor.
Page = list[tuple[int, MarketTask]]

# A list is the union of these selections. Each is named by the index that serves it.
_WAITING = "deal_waiting WHERE waiting_on = :name"
_UNREAD = (
    "deal_client_unread WHERE client = :name AND client_unread",
    "deal_provider_unread WHERE provider = :name AND provider_unread",
)
_UNAFFORDABLE = f"""deal_offered WHERE client = :name AND phase = 'submitted' AND price > (
    SELECT substr('{"0" * _PRICE_DIGITS}' || available, -{_PRICE_DIGITS})
    FROM profile WHERE name = :name AND length(available) <= {_PRICE_DIGITS})"""
_INBOX = (_WAITING, *_UNREAD, _UNAFFORDABLE)
_DISPUTED = "deal_dispute WHERE phase = 'disputed'"

_REPEATED_COLUMNS = "phase, waiting_on, review_by, price, due_at, client_unread, provider_unread"
_NEXT_CHANGE = "(SELECT coalesce(max(changed), 0) + 1 FROM deal)"


def _rows(db: Connection, condition: str, *values: object) -> Page:
    rows = db.execute(f"SELECT number, body FROM deal WHERE {condition}", values).fetchall()
    return [(number, load(body, MarketTask)) for number, body in rows]


def _latest(selections: Sequence[str]) -> str:
    """Return a query for the `changed` of the tasks on one page of a list."""
    page = "ORDER BY changed DESC LIMIT :limit"
    parts = (
        f"SELECT * FROM (SELECT changed FROM deal INDEXED BY {selection}"
        f" AND changed < :before {page})"
        for selection in selections
    )
    return f"{' UNION '.join(parts)} {page}"


def _page(
    db: Connection, selections: Sequence[str], name: str | None, before: int, limit: int
) -> Page:
    query = f"SELECT changed, body FROM deal WHERE changed IN ({_latest(selections)})"
    values = {"name": name, "before": before, "limit": limit}
    rows = db.execute(f"{query} ORDER BY changed DESC", values).fetchall()
    return [(changed, load(body, MarketTask)) for changed, body in rows]


def _count(db: Connection, selections: Sequence[str], name: str | None, limit: int) -> int:
    values = {"name": name, "before": NEVER, "limit": limit}
    return int(db.execute(f"SELECT count(*) FROM ({_latest(selections)})", values).fetchall()[0][0])


def get(db: Connection, task_id: str) -> MarketTask | None:
    return next((task for _, task in _rows(db, "id = ?", task_id)), None)


def inbox(db: Connection, name: str | None, before: int, limit: int) -> Page:
    """Return the tasks that wait for a profile or for its money, or that it has not read.

    The inbox of the operator, whose name is None, holds the disputes.
    """
    return _page(db, (_DISPUTED,) if name is None else _INBOX, name, before, limit)


def inbox_size(db: Connection, name: str | None, limit: int) -> int:
    return _count(db, (_DISPUTED,) if name is None else _INBOX, name, limit)


def unread_count(db: Connection, name: str, limit: int) -> int:
    return _count(db, _UNREAD, name, limit)


def profiles_with_inbox(db: Connection, owner: Owner | None, limit: int) -> list[str]:
    """Name an owner's profiles whose inboxes are not empty. None stands for all local owners."""
    tests = (f"EXISTS (SELECT 1 FROM deal INDEXED BY {selection})" for selection in _INBOX)
    has_inbox = " OR ".join(tests).replace(":name", "p.name")
    owned = "owner_kind = 'local'" if owner is None else "owner_kind = ? AND owner_id = ?"
    values = (limit,) if owner is None else (owner.kind, owner.id, limit)
    query = f"SELECT name FROM profile p WHERE {owned} AND ({has_inbox}) LIMIT ?"
    return sorted(name for (name,) in db.execute(query, values))


def waiting_oldest_first(db: Connection, name: str, after: int, limit: int) -> Page:
    """Return the tasks that wait for a profile's action, in the order of their creation."""
    return _rows(db, "waiting_on = ? AND number > ? ORDER BY number LIMIT ?", name, after, limit)


def of_profile(db: Connection, name: str | None, before: int, limit: int) -> Page:
    own = "deal_client WHERE client = :name", "deal_provider WHERE provider = :name"
    return _page(db, ("deal_changed WHERE 1",) if name is None else own, name, before, limit)


def of_listing(db: Connection, listing: str, provider: str | None, before: int, limit: int) -> Page:
    """Return the applications to a listing, newest first: all, or those of one provider."""
    newest = "number < ? ORDER BY number DESC LIMIT ?"
    condition = f"listing = ? AND +provider = coalesce(?, provider) AND {newest}"
    return _rows(db, condition, listing, provider, before, limit)


def applicants(db: Connection, listing: str) -> dict[str, str]:
    """Map each provider whose application is undecided to the id of that application."""
    query = "SELECT provider, id FROM deal WHERE listing = ? AND phase = 'submitted'"
    return dict(db.execute(f"{query} ORDER BY provider", (listing,)).fetchall())


def application(db: Connection, listing: str, provider: str) -> str | None:
    """Return the id of a provider's undecided application to a listing."""
    query = "SELECT id FROM deal WHERE listing = ? AND provider = ? AND phase = 'submitted'"
    return next((task_id for (task_id,) in db.execute(query, (listing, provider)).fetchall()), None)


def past_work_deadline(db: Connection, now: int, limit: int) -> list[MarketTask]:
    """Return the tasks whose work deadline has passed, and that are not yet marked overdue."""
    return [task for _, task in _rows(db, "due_at <= ? ORDER BY due_at LIMIT ?", now, limit)]


def past_review_deadline(db: Connection, now: int, limit: int) -> list[MarketTask]:
    return [task for _, task in _rows(db, "review_by <= ? ORDER BY review_by LIMIT ?", now, limit)]


def everything(db: Connection) -> Iterator[MarketTask]:
    return (load(body, MarketTask) for (body,) in db.execute("SELECT body FROM deal"))


def _repeated(task: MarketTask) -> tuple[object, ...]:
    """Return the values of `_REPEATED_COLUMNS`."""
    return (
        *(task.phase.value, task.waiting_on, task.review_by, task.price.zfill(_PRICE_DIGITS)),
        *(None if task.overdue else task.due_at, task.client_unread, task.provider_unread),
    )


def columns_match(db: Connection, task: MarketTask) -> bool:
    """Return whether the indexed columns and the thread's length agree with the record."""
    query = (
        f"SELECT client, provider, listing, {_REPEATED_COLUMNS},"
        " (SELECT count(*) FROM entry WHERE deal = id) FROM deal WHERE id = ?"
    )
    expected = task.client, task.provider, task.listing, *_repeated(task), task.version
    return db.execute(query, (task.id,)).fetchall() == [expected]


def update(db: Connection, task: MarketTask, *, keep_place: bool = False) -> None:
    """Store a task, and move the task to the top of its lists unless `keep_place` is set."""
    db.execute(
        f"UPDATE deal SET ({_REPEATED_COLUMNS}, body) = (?, ?, ?, ?, ?, ?, ?, ?),"
        f" changed = {'changed' if keep_place else _NEXT_CHANGE} WHERE id = ?",
        (*_repeated(task), dump(task), task.id),
    )


def save(
    db: Connection, task: MarketTask, entry: ThreadEntry, artifact: bytes | None = None
) -> None:
    """Add `entry` to the thread, and store the task as it is afterwards. Entry 1 inserts it."""
    if entry.number == 1:
        db.execute(
            f"INSERT INTO deal (id, client, provider, listing, {_REPEATED_COLUMNS}, body, changed)"
            f" VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {_NEXT_CHANGE})",
            (task.id, task.client, task.provider, task.listing, *_repeated(task), dump(task)),
        )
    else:
        update(db, task)
    row = task.id, entry.number, dump(entry), artifact
    db.execute("INSERT INTO entry VALUES (?, ?, ?, ?)", row)


def thread(db: Connection, task_id: str, after: int, limit: int) -> list[ThreadEntry]:
    """Return the entries of a task's thread, oldest first."""
    rows = db.execute(
        "SELECT body FROM entry WHERE deal = ? AND number > ? ORDER BY number LIMIT ?",
        (task_id, after, limit),
    ).fetchall()
    return [load(body, ThreadEntry) for (body,) in rows]


def artifact_piece(db: Connection, task_id: str, number: int, offset: int, length: int) -> bytes:
    """Return a piece of an artifact that is stored in its thread entry's row."""
    query = "SELECT substr(artifact, ?, ?) FROM entry WHERE deal = ? AND number = ?"
    return db.execute(query, (offset + 1, length, task_id, number)).fetchall()[0][0] or b""


def hold_result(db: Connection, task_id: str, data: bytes) -> None:
    db.execute("INSERT INTO held_result VALUES (?, ?)", (task_id, data))


def take_result(db: Connection, task_id: str) -> bytes | None:
    rows = db.execute("SELECT data FROM held_result WHERE deal = ?", (task_id,)).fetchall()
    db.execute("DELETE FROM held_result WHERE deal = ?", (task_id,))
    return rows[0][0] if rows else None
