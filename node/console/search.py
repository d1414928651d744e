"""Searches and filters the sales or the purchases, in a time that does not grow with their number.

The first search after a start builds an index, from the newest record to the oldest. A search
answers at once from what has been indexed, and its open page fills up as the work goes on.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

import trio
from attrs import frozen

from tallynode.journal import admissions, orders
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.search_index import SearchIndex, SearchIndexError
from tallynode.journal.values import NEVER
from tallynode.journal.writer import Journal
from tallynode.node.observe.changed_keys import ChangedKeys
from tallynode.node.support.errors import Refused

R = TypeVar("R")
K = TypeVar("K", bound=Hashable)

FIRST_RECORDS = 500  # The first search indexes this many records before it answers.
CHANGES_PER_SEARCH = 100  # Every search first brings this many changed records up to date.
# The rest is indexed in the background, with pauses in which the daemon serves everybody else.
RECORDS_PER_STEP = 20
PAUSE_SECS = 0.002

# The text of a record that is searched, and the facets by which the record is filtered.
Document = tuple[str, Sequence[str]]


@frozen
class RecordTable(Generic[K, R]):
    """The queries of one kind of record. A position is a record's row id."""

    newest: Callable[[Db, int, int], list[tuple[int, R]]]  # Takes an upper bound and a limit.
    position_of: Callable[[Db, K], int | None]

    def at(self, db: Db, position: int) -> R | None:
        return dict(self.newest(db, position + 1, 1)).get(position)


SALES = RecordTable(admissions.newest, admissions.position_of)
PURCHASES = RecordTable(orders.newest, orders.position_of)


class Search(Generic[K, R]):
    """Keeps the index of one kind of record in step with the journal, while somebody searches."""

    def __init__(
        self,
        nursery: trio.Nursery,
        journal: Journal,
        table: RecordTable[K, R],
        changes: ChangedKeys[K],
        document_of: Callable[[R], Document],
    ) -> None:
        self._nursery = nursery
        self._journal = journal
        self._table = table
        self._changes = changes
        self._document_of = document_of
        self._index: SearchIndex | None = None
        self._unindexed_before = 0  # The records before this position have yet to be indexed.
        self._is_working = False

    @property
    def is_complete(self) -> bool:
        return not self._is_working

    def newest(
        self, words: str, facets: Sequence[str], before: int, limit: int
    ) -> list[tuple[int, R]]:
        """Return the newest records before a position that have all these words and facets."""
        if not words.strip() and not facets:
            return self._journal.read(lambda db: self._table.newest(db, before, limit))
        try:
            index = self._current_index()
            found: list[tuple[int, R]] = []
            while positions := index.newest(words, facets, before, limit - len(found)):
                for position in positions:
                    if (record := self._record_at(position)) is None:
                        index.remove(position)  # An unpaid reservation was deleted.
                    else:
                        found.append((position, record))
                before = positions[-1]
        except SearchIndexError as error:
            self._changes.stop()
            raise Refused("no_space", f"the search index could not be written: {error}") from None
        return found

    def _record_at(self, position: int) -> R | None:
        return self._journal.read(lambda db: self._table.at(db, position))

    def _current_index(self) -> SearchIndex:
        if self._index is None or not self._changes.is_complete:
            if self._index is not None:
                self._index.close()
            self._index, self._unindexed_before = SearchIndex(), NEVER
            self._changes.start()
            self._index_older(self._index, FIRST_RECORDS)
        has_more = self._index_changes(self._index, CHANGES_PER_SEARCH)
        if (has_more or self._unindexed_before) and not self._is_working:
            self._is_working = True
            self._nursery.start_soon(self._catch_up)
        return self._index

    async def _catch_up(self) -> None:
        # After an error, the next search starts a new index, and reports the error if it recurs.
        is_done = False
        with suppress(SearchIndexError, JournalUnavailable):
            while self._index is not None and not is_done:
                has_more = self._index_changes(self._index, RECORDS_PER_STEP)
                self._index_older(self._index, RECORDS_PER_STEP)
                is_done = not has_more and not self._unindexed_before
                await trio.sleep(PAUSE_SECS)
        if not is_done:
            self._changes.stop()
        self._is_working = False

    def _index_older(self, index: SearchIndex, limit: int) -> None:
        rows = self._journal.read(lambda db: self._table.newest(db, self._unindexed_before, limit))
        for position, record in rows:
            index.put(position, *self._document_of(record))
        index.commit()
        self._unindexed_before = rows[-1][0] if len(rows) == limit else 0

    def _index_changes(self, index: SearchIndex, limit: int) -> bool:
        """Index up to `limit` changed records again, and return whether more may be waiting."""

        def index_next(db: Db) -> bool:
            if (key := self._changes.take()) is None:
                return False
            position = self._table.position_of(db, key)
            if position is not None and (record := self._table.at(db, position)) is not None:
                index.put(position, *self._document_of(record))
            return True

        has_more = all(self._journal.read(index_next) for _ in range(limit))
        index.commit()
        return has_more
