"""A full-text index of admissions or orders, in a temporary database beside the journal's own.

The index is not part of the journal, so a sale pays nothing for it, and a backup does not hold the
words of a retired task. A record's *position* is its row id in the journal.
"""

import sqlite3
from collections.abc import Iterable

from tallynode.journal.market.words import indexed, query

SearchIndexError = sqlite3.Error


def _facet_term(facet: str) -> str:
    return facet.encode().hex()


class SearchIndex:
    """Finds the positions of records by their words and by their facets, which match exactly.

    Every method may raise SearchIndexError, for example when the disk for temporary files is full.
    """

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # SQLite deletes a database with no name when it is closed.
        self._db.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE VIRTUAL TABLE entry USING fts5 (text, facets, columnsize = 0);"
        )

    def close(self) -> None:
        self._db.close()

    def put(self, position: int, text: str, facets: Iterable[str]) -> None:
        row = position, indexed(text), " ".join(map(_facet_term, facets))
        self._db.execute("INSERT OR REPLACE INTO entry (rowid, text, facets) VALUES (?, ?, ?)", row)

    def remove(self, position: int) -> None:
        self._db.execute("DELETE FROM entry WHERE rowid = ?", (position,))

    def commit(self) -> None:
        self._db.commit()

    def newest(self, search: str, facets: Iterable[str], before: int, limit: int) -> list[int]:
        """Return the positions of the records that have all these words and facets."""
        parts = [f'facets : "{_facet_term(facet)}"' for facet in facets]
        if search.strip():
            parts.append(f"text : ({query(search)})")
        rows = self._db.execute(
            "SELECT rowid FROM entry WHERE entry MATCH ? AND rowid < ? ORDER BY rowid DESC LIMIT ?",
            (" AND ".join(parts), before, limit),
        )
        return [position for (position,) in rows]
