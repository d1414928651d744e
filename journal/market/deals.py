"""SQL for market tasks and their threads. Lists are newest first, from an index."""

from collections.abc import Iterator
from sqlite3 import Connection

from tallynode.journal.market.records import Deal, Entry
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

Page = list[tuple[int, Deal]]

_NEWEST = "number < ? ORDER BY number DESC LIMIT ?"


def _rows(db: Connection, condition: str, *values: object) -> Page:
    rows = db.execute(f"SELECT number, body FROM deal WHERE {condition}", values).fetchall()
    return [(number, load(body, Deal)) for number, body in rows]


def get(db: Connection, deal_id: str) -> Deal | None:
    return next((deal for _, deal in _rows(db, "id = ?", deal_id)), None)


def inbox(db: Connection, name: str, before: int, limit: int) -> Page:
    return _rows(db, f"waiting_on = ? AND {_NEWEST}", name, before, limit)


def awaiting(db: Connection, name: str, after: int, limit: int) -> Page:
    """The inbox, oldest first."""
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
    """Every application, or those of one provider."""
    condition = f"listing = ? AND +provider = coalesce(?, provider) AND {_NEWEST}"
    return _rows(db, condition, listing, provider, before, limit)


def applicants(db: Connection, listing: str) -> dict[str, str]:
    """Each provider whose application is undecided, and that task's id."""
    query = "SELECT provider, id FROM deal WHERE listing = ? AND phase = 'submitted'"
    return dict(db.execute(f"{query} ORDER BY provider", (listing,)).fetchall())


def overdue(db: Connection, now: int, limit: int) -> list[Deal]:
    return [deal for _, deal in _rows(db, "review_by <= ? ORDER BY review_by LIMIT ?", now, limit)]


def everything(db: Connection) -> Iterator[Deal]:
    return (load(body, Deal) for (body,) in db.execute("SELECT body FROM deal"))


def is_filed_rightly(db: Connection, deal: Deal) -> bool:
    """Whether the columns, and the length of its thread, say what the record says."""
    query = (
        "SELECT client, provider, listing, phase, waiting_on, review_by,"
        " (SELECT count(*) FROM entry WHERE deal = id) FROM deal WHERE id = ?"
    )
    expected = deal.client, deal.provider, deal.listing, deal.phase, deal.waiting_on, deal.review_by
    return db.execute(query, (deal.id,)).fetchall() == [(*expected, deal.version)]


def save(db: Connection, deal: Deal, entry: Entry, artifact: bytes | None = None) -> None:
    """Store a task as it is after `entry`. The first entry makes the task."""
    changing = deal.phase.value, deal.waiting_on, deal.review_by, dump(deal)
    if entry.number == 1:
        fixed = deal.id, deal.client, deal.provider, deal.listing
        db.execute("INSERT INTO deal VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", (*fixed, *changing))
    else:
        db.execute(
            "UPDATE deal SET phase = ?, waiting_on = ?, review_by = ?, body = ? WHERE id = ?",
            (*changing, deal.id),
        )
    row = deal.id, entry.number, dump(entry), artifact
    db.execute("INSERT INTO entry VALUES (?, ?, ?, ?)", row)


def thread(db: Connection, deal_id: str, after: int, limit: int) -> list[Entry]:
    """Oldest first."""
    rows = db.execute(
        "SELECT body FROM entry WHERE deal = ? AND number > ? ORDER BY number LIMIT ?",
        (deal_id, after, limit),
    ).fetchall()
    return [load(body, Entry) for (body,) in rows]


def artifact(db: Connection, deal_id: str, number: int) -> tuple[Entry, bytes] | None:
    rows = db.execute(
        "SELECT body, artifact FROM entry WHERE deal = ? AND number = ? AND artifact IS NOT NULL",
        (deal_id, number),
    ).fetchall()
    return next(((load(body, Entry), data) for body, data in rows), None)


def hold_result(db: Connection, deal_id: str, data: bytes) -> None:
    db.execute("INSERT INTO held_result VALUES (?, ?)", (deal_id, data))


def take_result(db: Connection, deal_id: str) -> bytes | None:
    rows = db.execute("SELECT data FROM held_result WHERE deal = ?", (deal_id,)).fetchall()
    db.execute("DELETE FROM held_result WHERE deal = ?", (deal_id,))
    return rows[0][0] if rows else None
