"""Listings, and the full-text index by which open listings are searched."""

from sqlite3 import Connection
from typing import Literal

from msgspec import Struct

from tallynode.journal.market import words
from tallynode.wire.msgpack_codec import dump, load

TABLES = """
CREATE TABLE listing (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    client TEXT NOT NULL REFERENCES profile,
    state TEXT NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX listing_open ON listing (number) WHERE state = 'open';
CREATE INDEX listing_client ON listing (client, number);
CREATE VIRTUAL TABLE listing_words USING fts5 (text, tokenize = 'porter unicode61');
"""

FORMAT_4 = """
UPDATE listing_words SET text = indexed_words(text);
"""


class Listing(Struct, frozen=True, kw_only=True):
    """A client's public request for work, to which any provider can apply."""

    id: str
    client: str
    text: str
    price: str
    work_secs: int | None = None  # The time allowed for the work. None is the market's default.
    state: Literal["open", "awarded", "withdrawn"] = "open"
    created_at: int


# Each listing comes with its row number, which is the cursor for the next page.
Page = list[tuple[int, Listing]]

_NEWEST = "number < ? ORDER BY number DESC LIMIT ?"


def _rows(db: Connection, condition: str, *values: object) -> Page:
    rows = db.execute(f"SELECT number, body FROM listing WHERE {condition}", values).fetchall()
    return [(number, load(body, Listing)) for number, body in rows]


def get(db: Connection, listing_id: str) -> Listing | None:
    return next((listing for _, listing in _rows(db, "id = ?", listing_id)), None)


def of_client(db: Connection, name: str, before: int, limit: int) -> Page:
    return _rows(db, f"client = ? AND {_NEWEST}", name, before, limit)


def search(db: Connection, text: str, before: int, limit: int) -> Page:
    """Return the open listings that contain all the words of `text`, newest first."""
    if not text.strip():
        return _rows(db, f"state = 'open' AND {_NEWEST}", before, limit)
    query = words.query(text)
    matches = (
        "SELECT rowid FROM listing_words WHERE listing_words MATCH ? AND rowid < ?"
        " ORDER BY rowid DESC LIMIT ?"
    )
    return _rows(db, f"number IN ({matches}) ORDER BY number DESC", query, before, limit)


def add(db: Connection, listing: Listing) -> None:
    row = listing.id, listing.client, listing.state, dump(listing)
    number = db.execute("INSERT INTO listing VALUES (NULL, ?, ?, ?, ?)", row).lastrowid
    text = words.indexed(listing.text)
    db.execute("INSERT INTO listing_words (rowid, text) VALUES (?, ?)", (number, text))


def close(db: Connection, listing: Listing) -> None:
    row = listing.state, dump(listing), listing.id
    db.execute("UPDATE listing SET state = ?, body = ? WHERE id = ?", row)
    number = "(SELECT number FROM listing WHERE id = ?)"
    db.execute(f"DELETE FROM listing_words WHERE rowid = {number}", (listing.id,))
