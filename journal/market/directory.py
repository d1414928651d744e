"""The directory: what each profile says about itself, and its record as a provider.

A profile's `rank` is its place in the directory. It is also the profile's row id in the full-text
index, so that a search returns its best matches first without sorting all of them.
"""

from collections.abc import Iterator
from sqlite3 import Connection

from attrs import astuple, frozen

from tallynode.journal.market import words

# Profiles with more completed work come first, then those with a description, then older ones.
_RANK = "(completed << 33) + ((about != '' OR service IS NOT NULL) << 32) + (1 << 32) - number"

FORMAT_4 = f"""
CREATE TABLE directory (
    number INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE REFERENCES profile,
    about TEXT NOT NULL DEFAULT '',
    service TEXT,
    price TEXT,
    completed INTEGER NOT NULL DEFAULT 0,
    disputes INTEGER NOT NULL DEFAULT 0,
    ratings INTEGER NOT NULL DEFAULT 0,
    stars INTEGER NOT NULL DEFAULT 0,
    rank INTEGER UNIQUE
);
CREATE INDEX directory_agent ON directory (name) WHERE service IS NOT NULL;
CREATE VIRTUAL TABLE directory_words USING fts5 (text, tokenize = 'porter unicode61');

CREATE TEMP VIEW counted_deal AS SELECT d.* FROM deal d
    JOIN profile c ON c.name = d.client JOIN profile p ON p.name = d.provider
    WHERE (c.owner_kind, c.owner_id) != (p.owner_kind, p.owner_id);
INSERT INTO directory (name, completed, disputes) SELECT name,
    (SELECT count(*) FROM counted_deal WHERE provider = profile.name AND phase = 'completed'),
    (SELECT count(*) FROM counted_deal WHERE provider = profile.name
        AND (phase = 'disputed' OR record_field(body, 'ruled')))
    FROM profile ORDER BY name;
DROP VIEW counted_deal;
UPDATE directory SET rank = {_RANK};
INSERT INTO directory_words (rowid, text) SELECT rank, indexed_words(name) FROM directory;
"""


@frozen
class DirectoryEntry:
    """One profile in the directory. The counts leave out work for profiles of the same owner."""

    name: str
    about: str = ""
    service: str | None = None  # The service that does an agent's work.
    price: str | None = None  # The lowest price that the agent takes.
    completed: int = 0
    disputes: int = 0
    ratings: int = 0
    stars: int = 0  # The sum of the ratings.


# Each entry comes with its rank, which is the cursor for the next page.
Page = list[tuple[int, DirectoryEntry]]

_FIELDS = "name, about, service, price, completed, disputes, ratings, stars"


def _rows(db: Connection, condition: str, *values: object) -> Page:
    rows = db.execute(f"SELECT rank, {_FIELDS} FROM directory WHERE {condition}", values)
    return [(rank, DirectoryEntry(*fields)) for rank, *fields in rows]


def get(db: Connection, name: str) -> DirectoryEntry:
    return next((entry for _, entry in _rows(db, "name = ?", name)), DirectoryEntry(name))


def search(db: Connection, text: str, before: int, limit: int) -> Page:
    """Return the profiles whose name, description or service has all the words of `text`."""
    if not text.strip():
        return _rows(db, "rank < ? ORDER BY rank DESC LIMIT ?", before, limit)
    matches = (
        "SELECT rowid FROM directory_words WHERE directory_words MATCH ? AND rowid < ?"
        " ORDER BY rowid DESC LIMIT ?"
    )
    return _rows(db, f"rank IN ({matches}) ORDER BY rank DESC", words.query(text), before, limit)


def local_agents(db: Connection) -> list[DirectoryEntry]:
    """Return the entries that name a service, and whose profiles belong to local accounts."""
    owner_kind = "(SELECT owner_kind FROM profile WHERE name = directory.name)"
    return [entry for _, entry in _rows(db, f"service IS NOT NULL AND {owner_kind} = 'local'")]


def everything(db: Connection) -> Iterator[DirectoryEntry]:
    return (DirectoryEntry(*row) for row in db.execute(f"SELECT {_FIELDS} FROM directory"))


def save(db: Connection, entry: DirectoryEntry) -> None:
    """Add or replace a profile's entry, and move the entry to its place in the search index."""
    name, rank = (entry.name,), "(SELECT rank FROM directory WHERE name = ?)"
    db.execute(f"DELETE FROM directory_words WHERE rowid = {rank}", name)
    db.execute("INSERT OR IGNORE INTO directory (name) VALUES (?)", name)
    db.execute(
        f"UPDATE directory SET ({_FIELDS}) = (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) WHERE name = ?1",
        astuple(entry),
    )
    db.execute(f"UPDATE directory SET rank = {_RANK} WHERE name = ?", name)
    text = words.indexed(f"{entry.name} {entry.service or ''} {entry.about}")
    db.execute(f"INSERT INTO directory_words (rowid, text) VALUES ({rank}, ?)", (*name, text))
